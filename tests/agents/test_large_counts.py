"""A count past int32's end gives the right schedule."""

import jax
import jax.numpy as jnp
import pytest

from runner.run_experiment import create_runner, load_gin_configs
from tests.helpers import metrics, train_cartpole


@pytest.mark.parametrize(("start", "rate"), [(0, 1 / 2), (1e9, 3 / 4), (2.5e9, 1)])
def test_the_learning_rate_anneals_over_billions_of_updates(start, rate):
    settings = {"name": "'sgd'", "learning_rate": 1, "anneal_start": start, "anneal_end": 3e9}
    load_gin_configs("dqn_cartpole.gin", [f"create_optimizer.{n}={v}" for n, v in settings.items()])
    optimizer = create_runner("run").agent.optimizer()
    state = jax.tree.map(lambda count: count + 1_500_000_000, optimizer.init(jnp.ones(())))
    step, _ = jax.jit(optimizer.update)(jnp.ones(()), state)
    assert -step == pytest.approx(rate)


def test_a_run_trains_with_counts_of_billions():
    counts = ["anneal_updates", "epsilon_decay_period", "target_update_period"]
    bindings = [f"DQNAgent.{name} = 3e9" for name in counts] + ["DQNAgent.initial_gamma = 0.9"]
    bindings += ["create_optimizer.anneal_end = 3e9", "Runner.replay_location = 'device'"]
    bindings += ["Runner.num_iterations = 1", "Runner.finish_episodes = False"]
    assert metrics(train_cartpole("run", *bindings))[0]["updates"] == 15
