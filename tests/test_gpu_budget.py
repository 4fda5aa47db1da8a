"""What a chunk would ask of an A100, by XLA's own compiler. docs/performance.md has the set-up."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import SHARED_DATA
from tests.helpers import ROOT

MEASURE = """
import json, pathlib, sys
from benchmarks.gpu_budget import measure
print(json.dumps([measure(sys.argv[2], int(n), pathlib.Path(sys.argv[1])) for n in sys.argv[3:]]))
"""


def budgets(preset, *seeds):
    """The waits, launches, state and scratch for each count of seeds."""
    plugin, target = os.environ.get("CUDA_PLUGIN"), SHARED_DATA / "a100.txtpb"
    if not (plugin and target.exists()):
        pytest.skip("this needs the A100's description, and JAX's CUDA plugin in CUDA_PLUGIN")
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{ROOT}{os.pathsep}{plugin}"}
    env["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={plugin}/nvidia/cuda_nvcc"
    command = [sys.executable, "-c", MEASURE, target, preset, *map(str, seeds)]
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["pqn_minatar", "dqn_minatar"])
def test_minatar_seldom_waits_for_the_host_and_a_batch_launches_little_more(preset):
    alone, batch = budgets(preset, 1, 16)
    for waits, launches, state, scratch in (alone, batch):
        assert 0 < waits <= 0.1 and 50 < launches < 250
        assert scratch < state / 4  # No replay is copied.
    assert batch[1] <= 1.5 * alone[1]


@pytest.mark.slow
def test_atari_waits_only_for_the_emulator_and_one_test_of_each_step():
    ((waits, launches, state, scratch),) = budgets("rainbow", 1)
    assert 2 < waits <= 3 and launches < 100
    assert state > 7e9 and scratch < 32e6
