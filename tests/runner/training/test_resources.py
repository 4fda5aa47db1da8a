"""What a run is expected to need, against what it writes."""

from pathlib import Path

import pytest

from runner.run_experiment import create_runner, load_gin_configs
from tests.helpers import TINY_CARTPOLE


@pytest.mark.parametrize("act_with_target", [False, True])
def test_each_iteration_is_expected_to_add_a_weights_file(act_with_target):
    def runner(iterations):
        bindings = [*TINY_CARTPOLE, "MLPNetwork.hidden_units = 256", "Runner.training_steps = 1"]
        bindings += ["DQNAgent.target_tau = 0.5", f"DQNAgent.act_with_target = {act_with_target}"]
        bindings += ["DQNAgent.target_update_period = 8_000", "Runner.evaluation_steps = 0"]
        load_gin_configs("dqn_cartpole.gin", [*bindings, f"Runner.num_iterations = {iterations}"])
        return create_runner("run")

    longer, short = runner(2), runner(1)
    short.run_experiment()
    written = Path("run/checkpoints/weights.0.safetensors").stat().st_size
    assert longer.needs.disk - short.needs.disk == pytest.approx(written, rel=0.02)
