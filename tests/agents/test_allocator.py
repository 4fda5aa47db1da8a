import platform
import subprocess
import sys

import pytest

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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
def test_an_agents_scratch_memory_is_not_faulted_in_again():
    build = "from runner.process import prepare_process; prepare_process()"
    faults = subprocess.check_output([sys.executable, "-c", build + UPDATES])
    assert int(faults) < 100  # Left alone, glibc faults on every page: 73,000 times.
