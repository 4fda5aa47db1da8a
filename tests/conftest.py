import os
from pathlib import Path

import gin
import jax
import pytest

pytest.register_assert_rewrite("tests.helpers", "tests.replay.model")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """Many tests build the same small agent. Processes that they start still compile afresh."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def clean_gin_and_directory(tmp_path, monkeypatch):
    gin.clear_config()
    monkeypatch.chdir(tmp_path)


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
