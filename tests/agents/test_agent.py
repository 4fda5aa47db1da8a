import functools

import gin
import jax
import numpy as np
import pytest

from agents import DQNAgent, RainbowAgent, seeds
from agents.acting.exploration import linearly_decaying_epsilon
from agents.networks.vector import MLPNetwork
from replay.errors import SettingError

SMALL = {
    "num_actions": 3,
    "observation_shape": (1,),
    "observation_dtype": np.float32,
    "network": functools.partial(MLPNetwork, hidden_units=8),
}


@pytest.fixture(autouse=True)
def small_replay(clean_gin_and_directory):
    gin.parse_config(["ReplayBuffer.replay_capacity = 2000", "ReplayBuffer.batch_size = 4"])


def play(agent, rounds, num_envs=1, start=0):
    """The observation counts the rounds, and every tenth round is terminal."""
    taken = []
    for t in range(start, start + rounds):
        taken.append(agent.batch_act(np.full((num_envs, 1), t + 1.0)))
        done = np.full(num_envs, t % 10 == 9)
        agent.batch_observe(
            np.full((num_envs, 1), t + 2.0), np.full(num_envs, 5.0), done, done & False
        )
    return np.array(taken)


def stored(agent):
    slots = [i for i in range(2000) if agent.replay.is_valid_transition(i)]
    return agent.replay.sample_transition_batch(len(slots), slots)


def test_the_nature_network_has_dopamines_shapes_and_scale():
    agent = RainbowAgent(num_actions=6)
    shapes = {name: layer["kernel"].shape for name, layer in agent.learner.weights().items()}
    assert shapes == {
        "conv_0": (8, 8, 4, 32),
        "conv_1": (4, 4, 32, 64),
        "conv_2": (3, 3, 64, 64),
        "dense_0": (7744, 512),
        "head": (512, 6 * 51),
    }
    for each, variance in [(agent, 3**-0.5 / 7744), (DQNAgent(num_actions=6), 2 / (7744 + 512))]:
        limit = np.abs(each.learner.weights()["dense_0"]["kernel"]).max()
        assert limit == pytest.approx((3 * variance) ** 0.5, rel=1e-3)
    assert (agent.update_horizon, agent.support[0], agent.replay.batch_size) == (3, -10, 4)


def test_epsilon_is_one_until_learning_starts_then_linear():
    values = [linearly_decaying_epsilon(100, step, 20, 0.1) for step in (0, 20, 70, 120, 999)]
    assert values == pytest.approx([1, 1, 0.55, 0.1, 0.1])
    assert linearly_decaying_epsilon(0, 21, 20, 0.1) == 0.1


@pytest.mark.parametrize("num_envs", [1, 3, 64])
def test_periods_count_agent_steps_whatever_the_number_of_environments(num_envs, monkeypatch):
    agent = RainbowAgent(
        **SMALL,
        num_envs=num_envs,
        min_replay_history=50,
        update_period=10,
        target_update_period=501,
    )
    copies = []
    monkeypatch.setattr(agent.learner, "sync_target", lambda: copies.append(agent.updates))
    play(agent, 1152 // num_envs, num_envs)
    assert (agent.training_steps, agent.updates) == (1152, 115 - 5)
    assert copies == [50 - 5, 100 - 5]  # At steps 501 and 1,002, not at 5,010.


def test_the_target_network_stands_still_between_copies():
    agent = DQNAgent(**SMALL, min_replay_history=4, update_period=1, target_update_period=20)
    initial = agent.learner.weights()["head"]["kernel"]
    play(agent, 19)
    np.testing.assert_array_equal(agent.learner.state.target_params["head"]["kernel"], initial)
    play(agent, 1, start=19)
    copied = agent.learner.weights()["head"]["kernel"]
    play(agent, 5, start=20)
    np.testing.assert_array_equal(agent.learner.state.target_params["head"]["kernel"], copied)
    assert not np.array_equal(copied, initial)


def test_it_acts_on_the_stacks_that_it_stores_and_clips_rewards(monkeypatch):
    agent = DQNAgent(**SMALL, stack_size=3, epsilon_fn=lambda *_: 0.0)
    seen = []
    monkeypatch.setattr(
        agent._training_actor, "_policy", lambda s, key: seen.append(s[0].copy()) or 1
    )
    play(agent, 20)
    batch = stored(agent)
    np.testing.assert_array_equal(batch.state, seen)
    assert batch.state[9:12, 0].tolist() == [[8, 9, 10], [0, 0, 11], [0, 11, 12]]
    assert (set(batch.action), set(batch.reward), batch.terminal.sum()) == ({1}, {1}, 2)


def test_no_transition_spans_a_restart_that_the_agent_was_not_told_of():
    agent = DQNAgent(**SMALL, stack_size=2)
    play(agent, 2)
    play(agent, 2, start=50)
    batch = stored(agent)
    assert batch.state[:, 0].tolist() == [[0, 1], [1, 2], [0, 51]]
    assert batch.next_state[:, 0].tolist() == [[1, 2], [2, 3], [51, 52]]


def test_evaluation_is_greedy_and_leaves_no_trace():
    plain, evaluated = (DQNAgent(**SMALL, min_replay_history=4, epsilon_eval=0) for _ in range(2))
    play(evaluated, 15)
    evaluated.eval_mode = True
    states = np.linspace(-9, 9, 7, dtype=np.float32).reshape(7, 1, 1)
    values = evaluated.learner.apply(evaluated.learner.state.params, states).outputs
    assert evaluated.batch_act(states[..., 0]).tolist() == values.argmax(-1).tolist()
    play(evaluated, 5, num_envs=7)
    evaluated.eval_mode = False
    np.testing.assert_array_equal(play(evaluated, 15, start=15), play(plain, 30)[15:])
    np.testing.assert_equal(evaluated.learner.weights(), plain.learner.weights())


def test_losses_become_priorities_by_the_bound_rule():
    gin.parse_config(
        [
            "PrioritizedReplayBuffer.priority_clip = 0.5",
            "PrioritizedReplayBuffer.priority_alpha = 2",
        ]
    )
    agent = RainbowAgent(**SMALL, min_replay_history=20)
    play(agent, 40)
    assert set(agent.replay.get_priority(stored(agent).indices).round(6)) == {0.25, 1.0}


@pytest.mark.parametrize("agent_type", [DQNAgent, RainbowAgent])
def test_a_loaded_agent_goes_on_as_the_saved_one(tmp_path, agent_type):
    settings = SMALL | {
        "min_replay_history": 10,
        "target_update_period": 16,
        "epsilon_decay_period": 40,
    }
    saved, loaded = agent_type(**settings), agent_type(**settings, seed=1)
    play(saved, 23, 2)
    saved.save(tmp_path / "agent")
    loaded.load(tmp_path / "agent")
    np.testing.assert_array_equal(play(loaded, 30, 2, start=23), play(saved, 30, 2, start=23))
    np.testing.assert_equal(loaded.learner.saved_state(), saved.learner.saved_state())

    saved.save(tmp_path / "agent", with_replay=False)
    assert list((tmp_path / "agent" / "agent_replay").iterdir()) == []
    loaded.load(tmp_path / "agent")
    assert loaded.replay.is_empty()


def test_weights_that_do_not_fit_are_refused(tmp_path):
    DQNAgent(**SMALL).save(tmp_path)
    with pytest.raises(SettingError, match=r"head/bias is \(3,\) there and \(4,\) here"):
        DQNAgent(**SMALL | {"num_actions": 4}).load(tmp_path)


def test_adams_entries_keep_their_places_in_a_save():
    agent = DQNAgent(**SMALL, min_replay_history=3)
    play(agent, 4)
    count, mean, square = agent.learner.saved_state()["optimizer"].values()
    gradient = mean["head"]["bias"] / 0.1
    assert count == 1
    np.testing.assert_allclose(square["head"]["bias"], 0.001 * gradient**2, rtol=1e-4)
    assert jax.tree.structure(mean) == jax.tree.structure(agent.learner.weights())


def test_neighbouring_seeds_share_no_stream():
    words = [
        seeds.derive(seed, stream).generate_state(64)
        for seed in range(4)
        for stream in seeds.Stream
    ]
    assert len(np.unique(words)) == np.size(words)
