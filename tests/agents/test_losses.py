import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import DQNAgent, NetworkOutput, RainbowAgent
from agents.losses import project_distribution
from agents.networks import MLPNetwork
from agents.protocols import Transitions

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
    learner = DQNAgent(**VECTORS).learner
    states = np.random.default_rng(0).normal(size=(2, 3, 1)).astype(np.float32)
    pair = Transitions(states, np.array([0, 1]), np.ones(2), np.full(2, 0.9), states)
    params = learner.state.params
    gradient = jax.jit(jax.grad(learner.objective, has_aux=True))

    both, result = gradient(params, params, pair, np.array([1.0, 0.0]), None)
    first, _ = gradient(params, params, jax.tree.map(lambda x: x[:1], pair), np.array([0.5]), None)
    np.testing.assert_allclose(both["head"]["kernel"], first["head"]["kernel"], atol=1e-6)
    assert np.abs(first["head"]["kernel"]).max() > 0.01
    assert result.losses[1] > 0
    assert result.metrics["loss"] == pytest.approx(result.losses[0] / 2)
