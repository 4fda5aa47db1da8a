"""The checkpoints of Dopamine's JAX agents, read without Dopamine."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

import agents
from agents import ReplayAgent
from agents.agent import BaseAgent
from replay.disk import storage
from replay.disk.storage import Tree
from replay.dopamine import safe_pickle
from replay.errors import DamagedFileError, SettingError
from runner.config import bindings
from runner.config.agent_names import AGENTS
from runner.envs.gym_lib import INPUT_BOUNDS

AGENT_NAMES: dict[str, type[BaseAgent]] = AGENTS | {
    "jax_dqn": agents.DQNAgent,
    "jax_rainbow": agents.RainbowAgent,
    "full_rainbow": agents.RainbowAgent,
    "jax_quantile": agents.QuantileAgent,
    "jax_implicit_quantile": agents.ImplicitQuantileAgent,
    "mimplicit_quantile": agents.MunchausenIQNAgent,
}

_CONVOLUTIONS = {f"Conv_{index}": f"conv_{index}" for index in range(3)}
_PARTS = {"kernel_mu": "kernel", "bias_mu": "bias"}
_CLASSIC_ACTIONS = {"CartPole": 2, "Acrobot": 3, "MountainCar": 3}
_MOST_ATARI_ACTIONS = 18
_USUAL_ATOMS: dict[int, type[BaseAgent]] = {
    51: agents.RainbowAgent,
    201: agents.RainbowAgent,
    200: agents.QuantileAgent,
}


def find(folder: Path) -> dict[int, Path]:
    return storage.numbered_files(folder, "ckpt.{}")


def folder_of(path: Path) -> Path | None:
    """Where the checkpoints are, if `path` is a Dopamine run or its checkpoints folder."""
    return next((folder for folder in (path / "checkpoints", path) if find(folder)), None)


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
        return {
            ours: {_PARTS.get(part, part): values for part, values in layers[theirs].items()}
            for theirs, ours in _our_names(layers, path).items()
        }
    except (KeyError, TypeError, IndexError, AttributeError):
        raise DamagedFileError(f"{path} does not hold its weights as Dopamine does.") from None


def _plain(node: Any) -> Any:
    if isinstance(node, safe_pickle.Inert):  # A FrozenDict, in either way that flax pickled them.
        node = node.arguments[0] if node.arguments else vars(node)["_dict"]
    if isinstance(node, dict):
        return {name: _plain(child) for name, child in node.items()}
    return np.asarray(node, np.float32)


def _our_names(layers: Tree, path: Path) -> dict[str, str]:
    """Our name for each of Dopamine's layers, which are numbered in the order of their use."""
    order = ["dense_0", "head", "value_head"]
    if "Dense_2" in layers and len(layers["Dense_2"]["kernel"]) != len(layers["Dense_0"]["bias"]):
        order = ["embedding", "dense_0", "head"]
    candidates = [
        _CONVOLUTIONS | {f"{kind}_{index}": name for index, name in enumerate(order[:count])}
        for kind in ("Dense", "NoisyNetwork")
        for count in (2, 3)
    ]
    hidden = {f"layers_{index}": f"dense_{index}" for index in range(len(layers) - 1)}
    for names in [*candidates, hidden | {"final_layer": "head"}]:
        if layers.keys() == names.keys():
            return names
    raise SettingError(
        f"{path} has the layers {', '.join(layers)}, which are not those of Dopamine's DQN, "
        "Rainbow, Full Rainbow, QR-DQN or IQN."
    )


def guess_game(weights: Tree) -> str | None:
    """The classic control task that has these sizes of observations and actions, if any."""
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
    agent_type, atoms = _identify(weights, agent_name, game, num_actions)
    options: dict[str, Any] = {"num_actions": len(weights["head"]["bias"]) // atoms, "seed": seed}
    if atoms > 1:
        options["num_atoms"] = atoms
    if "conv_0" in weights:
        options["stack_size"] = weights["conv_0"]["kernel"].shape[2]
        extras: dict[str, Any] = {
            "dueling": "value_head" in weights,
            "noisy": "bias_sigma" in weights["head"],
        }
        if any(extras.values()):
            options["network"] = functools.partial(agents.NatureNetwork, **extras)
        elif "embedding" in weights:
            cosines = len(weights["embedding"]["kernel"])
            options["network"] = functools.partial(agents.RainbowNetwork, num_cosines=cosines)
    else:
        inputs, units = weights["dense_0"]["kernel"].shape
        bounds = bindings.value(
            agents.MLPNetwork, "input_bounds", INPUT_BOUNDS.get(str(game).split("-")[0])
        )
        network = functools.partial(
            agents.MLPNetwork, num_layers=len(weights) - 1, hidden_units=units, input_bounds=bounds
        )
        options |= {
            "network": network,
            "observation_shape": (inputs,),
            "observation_dtype": np.float32,
        }
    return agent_type(**options)


def _identify(
    weights: Tree, name: str | None, game: str | None, num_actions: int | None
) -> tuple[type[BaseAgent], int]:
    """Tells a checkpoint's agent, and the number of its network's outputs for each action."""
    if name is not None and (
        name not in AGENT_NAMES or not issubclass(AGENT_NAMES[name], ReplayAgent)
    ):
        theirs = AGENT_NAMES.keys() - AGENTS.keys()
        raise SettingError(
            f"--agent_name is {name}, and must be one of {', '.join(sorted(theirs))}."
        )
    named, is_implicit = AGENT_NAMES.get(name or ""), "embedding" in weights
    if named and issubclass(named, agents.ImplicitQuantileAgent) != is_implicit:
        has = "has" if is_implicit else "lacks"
        raise SettingError(f"--agent_name is {name}, and the network {has} IQN's embedding.")

    outputs = len(weights["head"]["bias"])
    candidates: dict[int, type[BaseAgent]]
    if is_implicit:
        candidates = {1: named or agents.ImplicitQuantileAgent}
    elif named is agents.DQNAgent or (named is None and outputs <= _MOST_ATARI_ACTIONS):
        candidates = {1: agents.DQNAgent}
    elif bound := bindings.value(named or agents.RainbowAgent, "num_atoms"):
        candidates = {int(bound): named or agents.RainbowAgent}
    elif "value_head" in weights:
        candidates = {len(weights["value_head"]["bias"]): named or agents.RainbowAgent}
    else:
        candidates = {atoms: named or usual for atoms, usual in _USUAL_ATOMS.items()}
        if named and num_actions:
            candidates[max(math.ceil(outputs / num_actions), 2)] = named
    for atoms, agent_type in candidates.items():
        if outputs % atoms == 0 and num_actions in (None, outputs // atoms):
            return agent_type, atoms
    played = f" for {game}'s {num_actions} actions" if num_actions else ""
    raise SettingError(
        f"The network has {outputs} outputs, which is not "
        f"{' or '.join(map(str, candidates))} for each action{played}. Check --game and "
        "--agent_name. For other numbers of atoms, give both."
    )
