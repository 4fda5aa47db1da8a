"""Every kind of image reaches the convolutions as [B, H, W, C] in [0, 1]."""

import types

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import DQNAgent
from replay.errors import SettingError
from runner.run_experiment import create_agent, create_runner, load_agent, load_gin_configs
from tests.runner.config.helpers import as_an_older_run

SMALL = ["NatureNetwork.convolutions = ((1, 3, 3),)", "NatureNetwork.hidden_units = 1"]
SMALL += ["ReplayBuffer.replay_capacity = 100", "Runner.num_iterations = 0"]
PICTURE = np.random.default_rng(0).integers(2, size=(6, 8, 4))
FIRST = np.moveaxis(PICTURE, -1, 0)


def agent_for(space, *bindings):
    load_gin_configs("dqn.gin", [*SMALL, *bindings])
    return create_agent(types.SimpleNamespace(observation_space=space, action_space=Discrete(2)))


def seen(agent, observation):
    states = np.asarray(observation, agent.observation_dtype)[None, ..., None]
    return agent.module.inputs(states)[0]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "picture"),
    [
        (0, 255, np.uint8, PICTURE),
        (0, 1, np.uint8, PICTURE),
        (0, 1, bool, PICTURE),
        (0, 1, np.float32, FIRST),
        (-1, 1, np.float32, PICTURE),
        (0, 255, np.uint8, FIRST[..., None]),
    ],
)
def test_the_range_and_layout_come_from_the_space(low, high, dtype, picture):
    agent = agent_for(Box(low, high, picture.shape, dtype))
    np.testing.assert_array_equal(seen(agent, low + (high - low) * picture), PICTURE)


def test_what_the_space_does_not_tell_is_asked_for_by_name():
    space, given = Box(-np.inf, np.inf, (5, 6, 8)), "create_agent.pixel_range = (0, 2)"
    with pytest.raises(SettingError, match=r"create_agent\.pixel_range"):
        agent_for(space)
    with pytest.raises(SettingError, match=r"create_agent\.channels_first"):
        agent_for(space, given)
    with pytest.raises(SettingError, match=r"pixel_range is \(1, 1\)"):
        agent_for(space, "create_agent.pixel_range = (1, 1)")
    agent = agent_for(space, given, "create_agent.channels_first = True")
    np.testing.assert_array_equal(seen(agent, np.ones(space.shape)), np.full((6, 8, 5), 0.5))
    with pytest.raises(SettingError, match="pixel_range"):
        DQNAgent(num_actions=2, observation_shape=(6, 6, 3), observation_dtype=np.float32)
    assert agent_for(space, "DQNAgent.network = @MLPNetwork", "MLPNetwork.hidden_units = 1")


@gin.configurable
class FloatPictures(gymnasium.Env):
    observation_space, action_space = Box(0, 1, FIRST.shape), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return FIRST, {}

    def step(self, action):
        return FIRST, 0.0, False, False, {}


def test_a_run_is_read_as_it_was_trained(capsys):
    command = [*SMALL, "Runner.create_environment_fn = @FloatPictures"]
    load_gin_configs("dqn.gin", command)
    for _ in range(2):
        create_runner("run").run_experiment()
    np.testing.assert_array_equal(seen(load_agent("run"), FIRST), PICTURE)

    earlier = ["create_agent.pixel_range = (0, 255)", "create_agent.channels_first = False"]
    load_gin_configs("dqn.gin", command + earlier)
    create_runner("old").run_experiment()
    as_an_older_run("old", "create_agent.pixel_range", "create_agent.channels_first")
    load_gin_configs("dqn.gin", command)
    for agent in (load_agent("old"), create_runner("old").agent):
        np.testing.assert_allclose(seen(agent, FIRST), FIRST / 255)
    assert capsys.readouterr().err.count(f"keeps its stored {', '.join(earlier)}.") == 1
