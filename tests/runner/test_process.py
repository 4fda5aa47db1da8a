import platform
import subprocess
import sys

import jax
import numpy as np
import pytest

from agents.backend import random_bits

# A thread, as XLA's are, holds 40 MB and then takes and frees 30 MB of scratch ten times.
UPDATES = """
import resource, threading

def updates():
    held = [b"x" * 100_000 for _ in range(400)]
    for _ in range(2):
        b"x" * 30_000_000
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(10):
        b"x" * 30_000_000
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

thread = threading.Thread(target=updates)
thread.start()
thread.join()
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
def test_an_agents_scratch_memory_is_not_faulted_in_again():
    build = "from runner.process import prepare_process; prepare_process()"
    faults = subprocess.check_output([sys.executable, "-c", build + UPDATES])
    assert int(faults) < 100  # Left alone, glibc faults on every page: 73,000 times.


COMPILING = """
import os, jax, runner.run_experiment as api
assert jax.config.jax_compilation_cache_dir is None  # Importing changes nothing.
api.prepare_process()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1.0)
print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
"""


@pytest.mark.parametrize("opted_out", [False, True])
def test_programs_are_kept_in_the_users_cache_unless_they_opt_out(opted_out, monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LEVODOPA_KEEP_PROCESS", "1" * opted_out)
    printed = subprocess.check_output([sys.executable, "-c", COMPILING], text=True)
    assert printed.strip() == ("None" if opted_out else "false")
    assert any(tmp_path.glob("levodopa/xla/*")) != opted_out


@pytest.mark.slow
def test_a_cached_program_that_was_cut_short_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    untuned = "assert jax.config.jax_persistent_cache_enable_xla_caches == 'none'"
    code = COMPILING.replace("assert jax.config.jax_compilation_cache_dir is None", "") + untuned

    def warns():
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
        return b"Error reading" in done.stderr

    assert not warns()
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert (warns(), warns()) == (True, False)


def test_the_shorter_threefry_gives_the_known_answers():
    """Rows of key, counter and result, from Random123's known-answer tests."""
    known = np.uint32(
        [
            [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
            [*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7],
            [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
        ]
    ).T
    np.testing.assert_array_equal(jax.jit(random_bits.threefry)(*known[:4]), known[4:])


@pytest.mark.parametrize("size", [1, 20_000])
def test_the_faster_permutation_is_jaxs(size):
    key, values = jax.random.PRNGKey(size), 3 * np.arange(size)
    ours = jax.jit(random_bits.permutation)(key, values)
    np.testing.assert_array_equal(ours, jax.jit(jax.random.permutation)(key, values))
