"""A setting's mark says when it may change, and an unmarked one follows what refers to it."""

from typing import Annotated

import gin
import pytest

from agents.changes import Changes
from runner.config import allowed_changes
from runner.run_experiment import load_gin_configs


@gin.configurable
def marked_part(plain=0, free: Annotated[int, Changes.ON_RESUME] = 0): ...


@pytest.mark.parametrize(
    ("setting", "settings", "expected"),
    [
        ("Runner.keep_replay", {}, Changes.ON_RESUME),
        ("Runner.num_envs", {}, Changes.NEVER),
        ("DQNAgent.gamma", {"create_agent.agent_name": "@DQNAgent"}, Changes.ON_FORK),
        ("own/create_optimizer.rate_after_annealing", {}, Changes.ON_RESUME),
        ("MLPNetwork.layer_norm", {"DQNAgent.network": "@MLPNetwork"}, Changes.NEVER),
        ("MLPNetwork.dropout", {"DQNAgent.network": "@MLPNetwork"}, Changes.ON_FORK),
        ("create_atari_environment.frame_skip", {}, Changes.NEVER),
        ("marked_part.plain", {}, Changes.ON_FORK),
        ("marked_part.plain", {"Runner.diagnostics": "[@marked_part]"}, Changes.ON_RESUME),
        (
            "marked_part.plain",
            {"Runner.diagnostics": "[@marked_part]", "DQNAgent.network": "@marked_part"},
            Changes.NEVER,
        ),
        ("marked_part.free", {"DQNAgent.network": "@marked_part"}, Changes.ON_RESUME),
    ],
)
def test_when_a_setting_may_change(setting, settings, expected):
    load_gin_configs([])
    assert allowed_changes.of(setting, settings) is expected
