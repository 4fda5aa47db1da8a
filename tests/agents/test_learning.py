import functools

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import DQNAgent, LossOutput, MLPNetwork, PPOAgent, PQNAgent, RainbowAgent
from agents.backend import stopwatch
from agents.core.state import Sums
from replay.errors import SettingError
from tests.agents.test_agent import SMALL, placed, play, small_replay  # noqa: F401


def test_several_updates_in_one_dispatch_equal_the_same_one_by_one():
    """With four environments, a round's four updates draw from the same replay either way."""
    singly, together = (
        DQNAgent(
            **SMALL,
            num_envs=4,
            min_replay_history=20,
            update_period=1,
            target_update_period=16,
            updates_per_dispatch=count,
        )
        for count in (1, 4)
    )
    np.testing.assert_array_equal(play(singly, 30, 4), play(together, 30, 4))
    assert singly.updates == together.updates == 100
    assert singly.take_metrics() == pytest.approx(together.take_metrics(), rel=1e-5)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-8),
        singly.executor.save()["learner"],
        together.executor.save()["learner"],
    )


def test_each_loss_of_a_dispatch_becomes_its_own_rows_priority(placed):  # noqa: F811
    def loss(online, target, batch, key):
        return LossOutput((batch.states.ravel() / 100) ** 2)

    settings = {"min_replay_history": 20, "updates_per_dispatch": 3, "overlap": True}
    agent = placed(RainbowAgent(**SMALL, **settings, loss_fn=loss))
    play(agent, 70)
    agent.executor.save()  # A save reads them back from the device.
    slots = [i for i in range(70) if agent.replay.get_priority([i]) not in (0, 1)]
    states = agent.replay.sample_transition_batch(len(slots), slots).state.ravel()
    assert len(slots) > 15
    np.testing.assert_allclose(agent.replay.get_priority(slots), states / 100, rtol=1e-4)


def test_with_overlap_a_steps_update_follows_the_next_steps_actions(placed, monkeypatch):  # noqa: F811
    settings = SMALL | {"min_replay_history": 4, "update_period": 1, "overlap": True}
    agent = placed(DQNAgent(**settings, epsilon_fn=lambda *_: 0.0))
    play(agent, 10)
    before, used, act = agent.weights(), [], agent.executor.programs.act

    def watched(training, params, *others):
        used.append(jax.tree.map(np.array, params))
        return act(training, params, *others)

    monkeypatch.setattr(agent.executor.programs, "act", watched)
    assert agent.updates == 5
    agent.batch_act([[1.0]])
    assert agent.updates == 6
    np.testing.assert_equal(used, [before])


def test_updates_with_nothing_to_sample_stay_owed(placed):  # noqa: F811
    agent = placed(DQNAgent(**SMALL, min_replay_history=0, update_period=1, update_horizon=5))
    play(agent, 5)
    assert agent.updates == 0
    play(agent, 1, start=5)
    assert agent.updates == 6


def test_a_metrics_mean_keeps_its_digits_over_many_updates():
    sums = Sums.of(["loss"])
    sums = jax.lax.fori_loop(0, 10**6, lambda _, s: s.after({"loss": jnp.full(1, 0.1)}), sums)
    assert sums.totals[0] / sums.count == pytest.approx(0.1, rel=1e-6)


def watching(agent_type, batches):
    """A subclass that appends each batch that its loss is given."""

    class Watched(agent_type):
        def loss(self, online, target, batch, key):
            jax.debug.callback(lambda batch: batches.append(jax.tree.map(np.array, batch)), batch)
            return super().loss(online, target, batch, key)

    return Watched


def test_a_rollout_keeps_the_outputs_that_it_acted_on_when_the_weights_change():
    batches, settings = [], {"rollout_length": 8, "num_epochs": 1}
    agent = watching(PPOAgent, batches)(**SMALL, **settings)
    states, before = np.arange(1.0, 9.0).reshape(8, 1, 1), agent.weights()
    after = agent.fresh_params(np.random.default_rng(0))
    play(agent, 5)
    agent.load_weights(after)
    play(agent, 3, start=5)
    jax.effects_barrier()
    seen = jax.tree.map(lambda *columns: np.concatenate(columns), *batches)
    expected = [agent.inspect(before, states[:5]).outputs, agent.inspect(after, states[5:]).outputs]
    in_order = np.argsort(seen.states.ravel())
    np.testing.assert_allclose(seen.outputs[in_order], np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize(("agent_type", "stack_size"), [(PQNAgent, 3), (PPOAgent, 1)])
def test_a_rollouts_targets_equal_a_naive_models(agent_type, stack_size):
    """Through terminals, truncations, restarts that are not announced, and a ring that wraps."""
    gin.parse_config(["ReplayBuffer.replay_capacity = 110", "ReplayBuffer.batch_size = 6"])
    rng, num_envs, length = np.random.default_rng(stack_size), 3, 8
    settings = {"rollout_length": length, "num_epochs": 1, "gamma": 0.9, "trace_lambda": 0.7}
    batches = []
    agent = watching(agent_type, batches)(
        **SMALL, **settings, stack_size=stack_size, num_envs=num_envs
    )

    def value(params, frames):
        state = np.array([0] * stack_size + frames, np.float32)[-stack_size:]
        return float(agent.state_values(forward(params, state[None, None]).outputs)[0])

    forward = jax.jit(agent.forward)
    episodes = [[rng.normal()] for _ in range(num_envs)]
    for _ in range(6):
        params, steps, expected = agent.weights(), [], {}
        for _ in range(length):
            agent.batch_act([episode[-1:] for episode in episodes])
            seen, rewards = rng.normal(size=num_envs), rng.random(num_envs)
            kinds = rng.choice(
                ["", "done", "reset", "unannounced"], num_envs, p=[0.7, 0.1, 0.1, 0.1]
            )
            agent.batch_observe(seen[:, None], rewards, kinds == "done", kinds == "reset")
            steps.append(list(zip(episodes, seen, rewards, kinds, strict=True)))
            episodes = [[rng.normal()] if k else [*e, s] for e, s, _, k in steps[-1]]
        for history in zip(*steps, strict=True):
            later = None
            for episode, seen, reward, kind in reversed(history):
                following = 0 if kind == "done" else value(params, [*episode, seen])
                mixed = following if kind or later is None else 0.3 * following + 0.7 * later
                later = reward + 0.9 * mixed
                expected[np.float32(episode[-1])] = later, later - value(params, episode)

        jax.effects_barrier()
        found = {
            state[0, -1]: targets
            for batch in batches
            for state, *targets in zip(batch.states, batch.returns, batch.advantages, strict=True)
        }
        assert found.keys() == expected.keys()
        np.testing.assert_allclose([found[k] for k in expected], [*expected.values()], atol=1e-5)
        batches.clear()
    assert agent.updates == 6 * 4
    assert agent.learner.target_params == {}


def test_a_buffer_too_small_for_a_rollout_is_refused():
    with pytest.raises(SettingError, match=r"rollouts of 128 in 8 stream\(s\) need 2,064"):
        PPOAgent(**SMALL, num_envs=8)


def test_noise_explores_in_training_and_is_off_in_evaluation():
    network = functools.partial(MLPNetwork, hidden_units=8, noisy=True, noise_sigma=5)
    agent = DQNAgent(**SMALL | {"network": network}, epsilon_fn=lambda *_: 0.0, epsilon_eval=0)
    assert len({agent.batch_act([[1.0]])[0] for _ in range(30)}) == 3
    agent.eval_mode = True
    assert len({agent.batch_act([[1.0]])[0] for _ in range(30)}) == 1


def test_the_stopwatch_charges_the_innermost_part(monkeypatch):
    monkeypatch.setattr(stopwatch.time, "perf_counter", iter([0, 1, 11, 13, 100, 104]).__next__)
    watch = stopwatch.Stopwatch()
    with watch("acting"), watch("learning"):
        pass
    with watch("acting"):
        pass
    assert watch.take() == {"emulator": 0, "acting": 7, "replay": 0, "learning": 10, "chunk": 0}
    assert not any(watch.take().values())
