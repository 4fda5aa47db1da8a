import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gin
import jax
import pytest

pytest.register_assert_rewrite("tests.helpers", "tests.replay.model")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all that was imported."""
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory, pytestconfig):
    """Many tests build the same small agent, as do the processes that they start."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # Workers share it.
    settings = {
        "jax_compilation_cache_dir": str(folder / "compiled"),
        "jax_traceback_in_locations_limit": 0,
        "jax_persistent_cache_min_compile_time_secs": 0,
        # Optimising takes longer than a quick test's training. The slow tests compile as users do.
        "jax_disable_most_optimizations": pytestconfig.option.markexpr == "not slow",
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    with mock.patch.dict(
        os.environ, {name.upper(): str(value) for name, value in settings.items()}
    ):
        yield


@pytest.fixture
def optimised():
    """For a quick test that must compile as users do."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def clean_gin_and_directory(tmp_path, monkeypatch):
    gin.clear_config()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


@pytest.fixture
def dopamine_files():
    """Real files of other people's runs. Each test that uses them has a twin that does not."""
    folder = SHARED_DATA / "dopamine-files"
    if not folder.is_dir():
        pytest.skip("the real Dopamine files are not here")
    return folder


@pytest.fixture(scope="session")
def dopamine_python():
    if not (python := os.environ.get("DOPAMINE_PYTHON")):
        pytest.skip("set DOPAMINE_PYTHON to an interpreter that has dopamine-rl 4.1.2")
    return python


@pytest.fixture(scope="session")
def wheel_contents(tmp_path_factory):
    """Built from a copy, so that the checkout gets no build folder."""
    folder = tmp_path_factory.mktemp("wheel")
    root, source = Path(__file__).parents[1], folder / "source"
    for package in ("runner", "agents", "replay", "configs"):
        shutil.copytree(root / package, source / package)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, f"--target={folder / 'site'}", source], check=True)
    return folder / "site"


@pytest.fixture
def installed(wheel_contents, monkeypatch):
    """Processes that the test starts import the wheel, and the dependencies that are here."""
    monkeypatch.setenv("PYTHONPATH", str(wheel_contents))
    return wheel_contents
