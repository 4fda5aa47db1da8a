"""Run by Dopamine's interpreter: `python dopamine_side.py <task> <folder> [arguments]`.

Each task has the real Dopamine compute something, and leaves the result in the folder.
"""

import pickle
import sys
import types
from pathlib import Path

import jax
import numpy as np


def make_dopamine_importable():
    """As published, it needs a package that it does not install and a name that JAX has moved."""
    for name in ("baselines", "baselines.common", "baselines.common.atari_wrappers"):
        sys.modules[name] = types.ModuleType(name)
    jax.interpreters.xla.pytype_aval_mappings = jax.core.pytype_aval_mappings


def pixels(folder, game, seed):
    from dopamine.discrete_domains import atari_lib

    env = atari_lib.create_atari_environment(game)
    emulator = env.environment.unwrapped
    emulator.ale.setInt("random_seed", int(seed))
    emulator.load_game()
    frames, steps = [env.reset()], []
    for action in np.random.default_rng(0).integers(env.action_space.n, size=1500):
        frame, reward, done, _ = env.step(action)
        frames.append(env.reset() if done else frame)
        steps.append((action, reward, done))
    np.savez(folder / "pixels.npz", frames=frames, steps=steps)


def gradients(folder, agent):
    """Plain gradient descent at rate 1 would round the gradient, so the optimizer keeps it."""
    import optax
    from dopamine.jax import networks
    from dopamine.jax.agents.dqn import dqn_agent
    from dopamine.jax.agents.rainbow import rainbow_agent

    given = pickle.loads((folder / "given.pickle").read_bytes())
    keeper = optax.GradientTransformation(lambda _: (), lambda grads, *_, **__: (grads, grads))
    batch = [given[name] for name in ("states", "actions", "next_states", "returns", "terminals")]
    start = (given["online"], given["target"], keeper, (), *batch)
    if agent == "dqn":
        grads, _, loss = dqn_agent.train(networks.NatureDQNNetwork(6), *start, 0.99, "mse")
    else:
        network, support = networks.RainbowNetwork(6, 51), jax.numpy.linspace(-10, 10, 51)
        grads, _, _, loss = rainbow_agent.train(network, *start, given["weights"], support, 0.99**3)
    (folder / "result.pickle").write_bytes(pickle.dumps(jax.tree.map(np.asarray, (loss, grads))))


def short_run(folder, agent, *bindings):
    import gin
    from dopamine.discrete_domains import run_experiment

    owner = {"dqn": "JaxDQNAgent", "rainbow": "JaxRainbowAgent"}[agent]
    gin.parse_config(f"""
        create_agent.agent_name = 'jax_{agent}'
        atari_lib.create_atari_environment.game_name = 'Pong'
        {owner}.min_replay_history = 100
        Runner.num_iterations = 2
        Runner.training_steps = 150
        Runner.evaluation_steps = 0
        Runner.max_steps_per_episode = 150
        ReplayBuffer.max_capacity = 2000
        ReplayBuffer.batch_size = 32
        PrioritizedSamplingDistribution.max_capacity = 2000
    """)
    gin.parse_config([f"{owner}.update_horizon = {3 if agent == 'rainbow' else 1}", *bindings])
    run_experiment.create_runner(str(folder), "continuous_train").run_experiment()


def features(folder, agent, states_file):
    from dopamine.jax import networks

    params = pickle.loads((folder / "checkpoints" / "ckpt.1").read_bytes())["online_params"]
    network = networks.NatureDQNNetwork(6) if agent == "dqn" else networks.RainbowNetwork(6, 51)
    extra = () if agent == "dqn" else (jax.numpy.linspace(-10, 10, 51),)

    def penultimate(state):
        _, captured = network.apply(params, state, *extra, capture_intermediates=True)
        return jax.nn.relu(captured["intermediates"]["Dense_0"]["__call__"][0])

    np.save(folder / "their_features.npy", jax.vmap(penultimate)(np.load(states_file)["state"]))


if __name__ == "__main__":
    make_dopamine_importable()
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
