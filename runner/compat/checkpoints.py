"""The checkpoints of Dopamine's JAX DQN and Rainbow, read without Dopamine."""

import functools
import math
from pathlib import Path
from typing import Any

import gin
import numpy as np

from agents import DQNAgent, RainbowAgent
from agents.base_agent import BaseAgent
from agents.networks import MLPNetwork
from replay import safe_pickle, storage
from replay.errors import DamagedFileError, SettingError
from replay.storage import Tree
from runner.envs.gym_lib import INPUT_BOUNDS

AGENT_NAMES = {
    "jax_dqn": DQNAgent,
    "jax_rainbow": RainbowAgent,
    "dqn": DQNAgent,
    "rainbow": RainbowAgent,
}

_ATARI_LAYERS = {
    "Conv_0": "conv_0",
    "Conv_1": "conv_1",
    "Conv_2": "conv_2",
    "Dense_0": "dense_0",
    "Dense_1": "head",
}
_CLASSIC_ACTIONS = {"CartPole": 2, "Acrobot": 3, "MountainCar": 3}
_MOST_ATARI_ACTIONS = 18
_USUAL_ATOMS = (51, 201)


def find(folder: Path) -> dict[int, Path]:
    return storage.numbered_files(folder, "ckpt.{}")


def read_weights(path: Path) -> Tree:
    """The online weights, under our names for the layers."""
    with path.open("rb") as file:
        bundle = safe_pickle.load(file, path)
    if not isinstance(bundle, dict):
        raise DamagedFileError(f"{path} is not a Dopamine checkpoint.")
    if "online_params" not in bundle:
        raise SettingError(
            f"{path} holds no weights. It is probably a TensorFlow agent's: those keep them in "
            "tf_ckpt files, which cannot be read. Only Dopamine's JAX agents can be analysed."
        )
    try:
        layers = _plain(bundle["online_params"])["params"]
        names = _our_names(list(layers), path)
        return {names[n]: {part: layers[n][part] for part in ("kernel", "bias")} for n in layers}
    except (KeyError, TypeError, IndexError):
        raise DamagedFileError(f"{path} does not hold its weights as Dopamine does.") from None


def _plain(node: Any) -> Any:
    if isinstance(node, safe_pickle.Inert):  # A FrozenDict, in either way that flax pickled them.
        node = node.arguments[0] if node.arguments else vars(node)["_dict"]
    if isinstance(node, dict):
        return {name: _plain(child) for name, child in node.items()}
    return np.asarray(node, np.float32)


def _our_names(layers: list[str], path: Path) -> dict[str, str]:
    perceptron = {f"layers_{i}": f"dense_{i}" for i in range(len(layers) - 1)} | {
        "final_layer": "head"
    }
    for names in (_ATARI_LAYERS, perceptron):
        if set(layers) == set(names):
            return names
    raise SettingError(
        f"{path} has the layers {', '.join(layers)}. "
        "Of Dopamine's networks, only those of DQN and Rainbow can be analysed."
    )


def guess_game(weights: Tree) -> str | None:
    """A classic control task is told by the sizes of its observations and actions."""
    if "conv_0" in weights:
        return None
    inputs, outputs = len(weights["dense_0"]["kernel"]), len(weights["head"]["bias"])
    for game, num_actions in _CLASSIC_ACTIONS.items():
        if inputs == len(INPUT_BOUNDS[game][0]) and outputs / num_actions in (1, *_USUAL_ATOMS):
            return game
    return None


def build_agent(
    weights: Tree, agent_name: str | None, game: str | None, num_actions: int | None, seed: int
) -> BaseAgent:
    """A fresh agent with a network of that shape. What is not given is read from the weights."""
    if agent_name is not None and agent_name not in AGENT_NAMES:
        raise SettingError(
            f"--agent_name is {agent_name}. Only jax_dqn and jax_rainbow can be analysed."
        )
    outputs = len(weights["head"]["bias"])
    atoms = _count_atoms(outputs, AGENT_NAMES.get(agent_name or ""), game, num_actions)
    options: dict[str, Any] = {"num_actions": outputs // atoms, "seed": seed}
    if "conv_0" in weights:
        options["stack_size"] = weights["conv_0"]["kernel"].shape[2]
    else:
        inputs, units = weights["dense_0"]["kernel"].shape
        bounds = gin.get_bindings(MLPNetwork).get(
            "input_bounds", INPUT_BOUNDS.get(str(game).split("-")[0])
        )
        network = functools.partial(
            MLPNetwork, num_layers=len(weights) - 1, hidden_units=units, input_bounds=bounds
        )
        options |= {
            "network": network,
            "observation_shape": (inputs,),
            "observation_dtype": np.float32,
        }
    return DQNAgent(**options) if atoms == 1 else RainbowAgent(**options, num_atoms=atoms)


def _count_atoms(
    outputs: int, agent: type | None, game: str | None, num_actions: int | None
) -> int:
    """Outputs for each action: 1 for DQN."""
    bound = gin.get_bindings(RainbowAgent).get("num_atoms")
    candidates = [int(bound)] if bound else [*_USUAL_ATOMS]
    if agent is RainbowAgent and num_actions and not bound:
        candidates.append(max(math.ceil(outputs / num_actions), 2))
    if agent is DQNAgent or (agent is None and outputs <= _MOST_ATARI_ACTIONS):
        candidates = [1]
    for atoms in candidates:
        if outputs % atoms == 0 and num_actions in (None, outputs // atoms):
            return atoms
    played = f" for {game}'s {num_actions} actions" if num_actions else ""
    raise SettingError(
        f"The network has {outputs} outputs, which is not "
        f"{' or '.join(map(str, candidates))} for each action{played}. Check --game and "
        "--agent_name. For a Rainbow with other atoms, give both. QR-DQN cannot be analysed."
    )
