import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gin
import jax
import numpy as np
import pytest

from agents.backend import xla

pytest.register_assert_rewrite("tests.helpers", "tests.replay.model")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


_FUSION_EMITTERS = "xla_cpu_use_fusion_emitters"


def is_quick(config):
    """Optimising takes longer than a quick test's training. The slow tests compile as users do."""
    return config.option.markexpr == "not slow"


def pytest_configure(config):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
    # XLA's older emitters compile in half the time. It aborts on a flag that it does not know.
    if is_quick(config) and jax.__version_info__[:2] == (0, 10):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --{_FUSION_EMITTERS}=false"
    # In the background or under nohup these are ignored, and the commands would inherit that.
    for number, handler in (
        (signal.SIGINT, signal.default_int_handler),
        (signal.SIGHUP, lambda *_: None),
    ):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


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
        "jax_disable_most_optimizations": is_quick(pytestconfig),
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    with mock.patch.dict(
        os.environ, {name.upper(): str(value) for name, value in settings.items()}
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def initialise_once(pytestconfig):
    """Agents whose initialisation traces alike share its program. The cache would lower each."""
    jit, programs = xla.jit_for_one_call, {}

    def shared(function):
        def call(*arguments):
            traced = jit(function).trace(*arguments)
            constants = (np.asarray(constant).tobytes() for constant in traced.jaxpr.consts)
            key = str(traced.jaxpr), jax.tree.structure(traced.out_info), *constants
            if key not in programs:
                programs[key] = traced.lower().compile()
            return programs[key](*arguments)

        return call

    with mock.patch.object(xla, "jit_for_one_call", shared if is_quick(pytestconfig) else jit):
        yield


@pytest.fixture
def optimised(monkeypatch):
    """For a quick test that must compile as users do."""
    monkeypatch.setitem(xla._CPU_OPTIONS, _FUSION_EMITTERS, True)
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def clean_gin_and_directory(tmp_path, monkeypatch):
    gin.clear_config()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    # Training notes there which of the user's modules it has run.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.parent / "state"))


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
