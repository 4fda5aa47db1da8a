import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agents
from agents import DQNAgent, NetworkOutput, RainbowAgent
from agents.core.update import Sample
from agents.losses import project_distribution
from agents.networks.vector import MLPNetwork
from agents.protocols import RolloutBatch, Transitions

KEY = jax.random.key(0)
VECTORS = {"num_actions": 2, "observation_shape": (3,), "network": MLPNetwork}


def fixed(outputs):
    return lambda _: NetworkOutput(jnp.array(outputs), None, {})


def batch(actions, returns, discounts):
    return Transitions(None, *map(jnp.array, (actions, returns, discounts)), None)


@pytest.mark.parametrize(("loss_type", "expected"), [("mse", [16, 0.25]), ("huber", [3.5, 0.125])])
def test_dqn(loss_type, expected):
    # Targets: 1 + 0.5 * 10 = 6 against 2; and, being terminal, 2.5 against 3.
    online, target = fixed([[1.0, 2.0], [3.0, 4.0]]), fixed([[10.0, 0.0], [7.0, 9.0]])
    agent = DQNAgent(**VECTORS, loss_type=loss_type)
    output = agent.loss(online, target, batch([1, 0], [1.0, 2.5], [0.5, 0.0]), None)
    np.testing.assert_allclose(output.per_sample, expected)
    assert output.metrics["mean_q"] == 2.5


def test_projection_splits_mass_between_neighbours_and_clips():
    atoms, mass = jnp.array([[-5.0, 0.25, 1.0, 9.0]]), jnp.array([[0.1, 0.4, 0.3, 0.2]])
    projected = project_distribution(atoms, mass, jnp.array([0.0, 1.0, 2.0]))
    np.testing.assert_allclose(projected, [[0.1 + 0.3, 0.1 + 0.3, 0.2]], rtol=1e-6)


def test_rainbow():
    agent = RainbowAgent(**VECTORS, num_atoms=3, vmin=0, vmax=2)
    assert agent.support.tolist() == [0, 1, 2]  # A vmin of 0 is not "unset".
    # The target prefers action 1. Its atoms move to 0.5, 1 and 1.5, and project to 0.1, 0.6, 0.3.
    target = fixed(np.log([[[0.8, 0.1, 0.1], [0.2, 0.2, 0.6]]]))
    online = fixed(np.log([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]]))
    output = agent.loss(online, target, batch([0], [0.5], [0.5]), None)
    np.testing.assert_allclose(
        output.per_sample, [0.1 * math.log(2) + 0.9 * math.log(4)], rtol=1e-6
    )


def test_importance_weights_scale_the_gradient_but_not_the_priorities():
    agent = DQNAgent(**VECTORS)
    states = np.random.default_rng(0).normal(size=(2, 3, 1)).astype(np.float32)
    pair = Transitions(states, np.array([0, 1]), np.ones(2), np.full(2, 0.9), states)
    params = agent.learner.params
    gradient = jax.jit(jax.grad(agent.executor.core.update.objective, has_aux=True))

    both, result = gradient(params, params, Sample(pair, np.array([1.0, 0.0])), KEY)
    first, _ = gradient(
        params, params, Sample(jax.tree.map(lambda x: x[:1], pair), np.array([0.5])), KEY
    )
    np.testing.assert_allclose(both["head"]["kernel"], first["head"]["kernel"], atol=1e-6)
    assert np.abs(first["head"]["kernel"]).max() > 0.01
    assert result.per_sample[1] > 0
    assert result.metrics["loss"] == pytest.approx(result.per_sample[0] / 2)


def test_double_q_learning_lets_the_online_network_choose():
    # Online prefers action 1, which the target values at 4, not 10. The target is 1 + 2, against 1.
    agent = DQNAgent(**VECTORS, double_dqn=True)
    output = agent.loss(fixed([[1.0, 2.0]]), fixed([[10.0, 4.0]]), batch([0], [1.0], [0.5]), None)
    np.testing.assert_allclose(output.per_sample, [4])


def test_quantile_regression():
    # The target prefers action 1, so its samples are 1 + 0.5 * (0, 6) = (1, 4).
    # Level 0.25 at 1.5: errors -0.5 and 2.5, Huber 0.125 and 2, weights 0.75 and 0.25.
    # Level 0.75 at 3:   errors -2 and 1,     Huber 1.5 and 0.5, weights 0.25 and 0.75.
    agent = agents.QuantileAgent(**VECTORS, num_atoms=2)
    online, target = fixed([[[1.5, 3.0], [9.0, 9.0]]]), fixed([[[2.0, 2.0], [0.0, 6.0]]])
    output = agent.loss(online, target, batch([0], [1.0], [0.5]), None)
    np.testing.assert_allclose(output.per_sample, [(0.09375 + 0.5) / 2 + (0.375 + 0.375) / 2])


def implicit(agent_type, levels, **settings):
    counts = ("num_tau_samples", "num_tau_prime_samples", "num_quantile_samples")
    agent = agent_type(**VECTORS, **dict(zip(counts, map(len, levels), strict=True)), **settings)
    agent.draw_levels = lambda *_: [jnp.array([each]) for each in levels]
    return agent


def linear(offsets, slopes):
    """Quantiles are offset + slope * level. The offsets are chosen by the state, 0 or 1."""

    def network(state, levels):
        quantiles = jnp.array(offsets[state])[:, None] + jnp.array(slopes)[:, None] * levels
        return NetworkOutput(quantiles[None], None, {})

    return network


@pytest.mark.parametrize(("double_dqn", "mean_huber"), [(False, (4 + 1.125) / 2), (True, 4)])
def test_iqn(double_dqn, mean_huber):
    levels = [[0.2], [0.75, 0.0], [0.9]]
    agent = implicit(agents.ImplicitQuantileAgent, levels, kappa=2.0, double_dqn=double_dqn)
    # The quantile is 2. At level 0.9 the target prefers action 1, at 3.6 against 3. Its samples
    # are 3.5 + 0.5 * (3, 0), with errors 3 and 1.5. Online prefers action 0: both errors are 3.
    online, target = linear([[1.8, 0], [5, 0]], [1, 0]), linear([None, [3, 0]], [0, 4])
    transitions = batch([0], [3.5], [0.5])._replace(states=0, next_states=1)
    output = agent.loss(online, target, transitions, None)
    np.testing.assert_allclose(output.per_sample, [0.2 * mean_huber / 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("bonus_network", "bonus"), [("target", 0.5 * math.log(0.25)), ("online", -1.0)]
)
def test_munchausen(bonus_network, bonus):
    levels, gap = [[0.5], [0.5], [0.5]], 0.5 * math.log(3)
    agent = implicit(agents.MunchausenIQNAgent, levels, tau=0.5, bonus_network=bonus_network)
    # The target gives action 0 a probability of 1/4 now. The online network gives it next to none,
    # which is clipped. Next, both actions are worth 1, so the soft value is 1 + tau * log 2.
    online, target = linear([[-4, 9], None], [0, 0]), linear([[0, gap], [1, 1]], [0, 0])
    transitions = batch([0], [2.0], [0.5])._replace(states=0, next_states=1)
    error = 2 + 0.9 * bonus + 0.5 * (1 + 0.5 * math.log(2)) + 4
    output = agent.loss(online, target, transitions, None)
    np.testing.assert_allclose(output.per_sample, [0.5 * (error - 0.5)], rtol=1e-5)


def test_munchausen_and_ppo_sample_their_policies():
    munchausen = agents.MunchausenIQNAgent(**VECTORS, tau=0.5)
    values = jnp.tile(jnp.array([[0.0], [0.5 * math.log(3)]]), (4000, 1, 1))
    logits = jnp.tile(jnp.array([0.0, math.log(3), 99.0]), (4000, 1))
    assert munchausen.policy(values, KEY).mean() == pytest.approx(0.75, abs=0.02)
    assert agents.PPOAgent(**VECTORS).policy(logits, KEY).mean() == pytest.approx(0.75, abs=0.02)


def test_pqn():
    steps = RolloutBatch(None, jnp.array([1, 0]), jnp.array([5.0, 2.0]), None, None)
    output = agents.PQNAgent(**VECTORS).loss(fixed([[1.0, 2.0], [3.0, 4.0]]), None, steps, None)
    np.testing.assert_allclose(output.per_sample, [4.5, 0.5])


def test_ppo():
    # Advantages (7, 3) normalise to (1, -1). Both ratios are 1.5: only the gain is clipped.
    # Values moved from 0 to 1. Against a return of 2 the clipped 0.1 is worse; against 0, 1 is.
    steps = RolloutBatch(
        None, jnp.array([0, 0]), jnp.array([2.0, 0.0]), jnp.array([7.0, 3.0]), jnp.zeros((2, 3))
    )
    online = fixed([[math.log(3), 0.0, 1.0]] * 2)
    output = agents.PPOAgent(**VECTORS).loss(online, None, steps, None)
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    expected = np.array([-1.1 + 0.25 * 1.9**2, 1.5 + 0.25]) - 0.01 * entropy
    np.testing.assert_allclose(output.per_sample, expected, rtol=1e-5)


def test_rem_takes_the_maximum_after_mixing(monkeypatch):
    # The draw (1, 3) gives shares 1/4 and 3/4. Mixed, the next values are 2 and 3. A maximum for
    # each head would give 5, and the heads' means would prefer action 0. The target is 2.5.
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.array([[1.0], [3.0]]))
    online, target = fixed([[[0.0, 0.0], [9.0, 5.0]]]), fixed([[[8.0, 0.0], [0.0, 4.0]]])
    agent = agents.REMAgent(**VECTORS, num_heads=2)
    output = agent.loss(online, target, batch([1], [1.0], [0.5]), KEY)
    np.testing.assert_allclose(output.per_sample, [6 - 2.5 - 0.5])


def test_cql_adds_its_penalty_outside_the_priorities():
    agent = agents.QuantileAgent(**VECTORS, num_atoms=2, cql_alpha=4.0)
    online, target = fixed([[[1.5, 3.0], [3.0, 3.5]]]), fixed([[[2.0, 2.0], [0.0, 6.0]]])
    networks = [mock.Mock(given_states=lambda _, n=network: n) for network in (online, target)]
    with mock.patch("agents.networks.bound.bind", side_effect=networks):
        sample = Sample(batch([0], [1.0], [0.5]), np.ones(1))
        total, losses = agent.executor.core.update.objective({}, {}, sample, KEY)
    np.testing.assert_allclose(losses.per_sample, [0.671875])  # As in test_quantile_regression.
    assert total - 0.671875 == pytest.approx(4 * math.log(1 + math.e))  # Values 2.25 and 3.25.
