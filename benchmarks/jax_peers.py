"""What `benchmarks.jax_envs` measures against: Rejax's PQN, and DQN as one plain `lax.scan`."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

UNITS, ROLLOUT, EPOCHS, MINIBATCHES = 64, 32, 2, 4
DQN_ENVS, DQN_BATCH, DQN_CAPACITY, DQN_TARGET_PERIOD = 4, 128, 50_000, 500
EPSILON, LEARNING_RATE = 0.05, 3e-4


def timed(train: Callable[[jax.Array], Any], steps: int, seeds: int = 1) -> Callable[[], float]:
    """Compiles `train` for so many seeds. The result runs it, and returns steps/s over all."""
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    train, keys = (jax.vmap(train), keys) if seeds > 1 else (train, keys[0])
    compiled = jax.jit(train).lower(keys).compile()

    def run() -> float:
        started = time.perf_counter()
        jax.block_until_ready(compiled(keys))
        return seeds * steps / (time.perf_counter() - started)

    return run


class _OneFlag:
    """gymnax 1.1's environment with the single `done` that Rejax expects."""

    def __init__(self, env: Any) -> None:
        self.reset, self._step, self.default_params = env.reset, env.step, env.default_params
        self.action_space, self.observation_space = env.action_space, env.observation_space

    def step(self, *arguments: Any) -> Any:
        observation, state, reward, terminated, truncated, info = self._step(*arguments)
        return observation, state, reward, terminated | truncated, info


def _cartpole() -> tuple[_OneFlag, Any]:
    env, params = importlib.import_module("gymnax").make("CartPole-v1")
    return _OneFlag(env), params


def rejax_pqn(num_envs: int, steps: int) -> Callable[[jax.Array], Any]:
    env, params = _cartpole()
    pqn = importlib.import_module("rejax").PQN.create(
        env=env,
        env_params=params,
        num_envs=num_envs,
        num_steps=ROLLOUT,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=LEARNING_RATE,
        eps_start=EPSILON,
        eps_end=EPSILON,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    return lambda key: pqn.replace(eval_callback=lambda *_: ()).train(key)[0].q_ts.params


def scanned_dqn(steps: int) -> Callable[[jax.Array], Any]:
    """It updates after every vector step, and saves and logs nothing."""
    env, env_params = _cartpole()
    network = nn.Sequential([nn.Dense(UNITS), nn.relu, nn.Dense(UNITS), nn.relu, nn.Dense(2)])
    optimizer = optax.adam(LEARNING_RATE)

    def loss(params: Any, target: Any, batch: Any) -> jax.Array:
        states, actions, rewards, dones, next_states = batch
        best_next = network.apply(target, next_states).max(axis=1)
        chosen = jnp.take_along_axis(network.apply(params, states), actions[:, None], 1)[:, 0]
        return jnp.square(rewards + 0.99 * ~dones * best_next - chosen).mean()

    def step(carry: Any, t: jax.Array) -> tuple[Any, None]:
        key, params, target, optimizer_state, ring, states, env_state = carry
        key, coin_key, action_key, env_key, draw_key = jax.random.split(key, 5)
        actions = jnp.where(
            jax.random.uniform(coin_key, (DQN_ENVS,)) < EPSILON,
            jax.random.randint(action_key, (DQN_ENVS,), 0, 2),
            network.apply(params, states).argmax(axis=1),
        )
        next_states, env_state, rewards, dones, _ = jax.vmap(env.step, (0, 0, 0, None))(
            jax.random.split(env_key, DQN_ENVS), env_state, actions, env_params
        )
        ring = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_slice_in_dim(
                rows, new, t * DQN_ENVS % DQN_CAPACITY, 0
            ),
            *(ring, (states, actions, rewards, dones, next_states)),
        )
        filled = jnp.minimum((t + 1) * DQN_ENVS, DQN_CAPACITY)
        slots = jax.random.randint(draw_key, (DQN_BATCH,), 0, filled)
        gradients = jax.grad(loss)(params, target, jax.tree.map(lambda rows: rows[slots], ring))
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        params = optax.apply_updates(params, updates)
        target = optax.periodic_update(params, target, t, DQN_TARGET_PERIOD // DQN_ENVS)
        return (key, params, target, optimizer_state, ring, next_states, env_state), None

    def train(key: jax.Array) -> Any:
        key, reset_key, weights_key = jax.random.split(key, 3)
        reset = jax.vmap(env.reset, (0, None))
        states, env_state = reset(jax.random.split(reset_key, DQN_ENVS), env_params)
        params = network.init(weights_key, states)
        row = (states[0], jnp.int32(0), jnp.float32(0), jnp.bool_(False), states[0])
        ring = jax.tree.map(lambda x: jnp.zeros((DQN_CAPACITY, *x.shape), x.dtype), row)
        first = (key, params, params, optimizer.init(params), ring, states, env_state)
        return jax.lax.scan(step, first, jnp.arange(steps // DQN_ENVS))[0][1]

    return train
