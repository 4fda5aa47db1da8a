"""The shape of the code, where import-linter cannot see it."""

import inspect
import itertools
import tomllib
from pathlib import Path

import pytest

from agents import DQNAgent
from runner.run_experiment import create_runner, load_gin_configs
from tests.helpers import ROOT, TINY_CARTPOLE, slow_except

PACKAGES = [ROOT / name for name in ("runner", "agents", "replay")]


class Reached(Exception):
    pass


IN_JAX = "Runner.create_environment_fn = @corridor"
PATHS = itertools.product(("host", "device"), ("", IN_JAX))


@pytest.mark.parametrize(("location", "environment"), slow_except(PATHS, ("device", IN_JAX)))
def test_a_loss_is_at_most_18_of_our_frames_from_run_experiment(location, environment, monkeypatch):
    """The environment in JAX plays in chunks, and CartPole in single steps."""
    bindings = [*TINY_CARTPOLE, "import tests.parts", environment, "Agent.min_replay_history = 8"]
    load_gin_configs("dqn_cartpole.gin", [*bindings, f"Runner.replay_location = '{location}'"])

    def loss(*arguments):
        files = ((Path(frame.filename), frame.function) for frame in inspect.stack(0))
        ours = [name for file, name in files if any(map(file.is_relative_to, PACKAGES))]
        if "gradient_step" in ours:
            raise Reached(*ours)
        return original(*arguments)

    original = DQNAgent.loss
    monkeypatch.setattr(DQNAgent, "loss", loss)
    with pytest.raises(Reached) as reached:
        create_runner("run").run_experiment()
    frames = ["loss", *reached.value.args]
    assert frames[-1] == "run_experiment"
    assert len(frames) <= 18, frames


def test_no_layer_has_members_that_may_import_each_other():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [layer for each in contracts["contracts"] for layer in each.get("layers", ())]
    assert layers and not [layer for layer in layers if ":" in layer]
