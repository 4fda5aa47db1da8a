"""Makes the agent that gin names."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
from ale_py.env import AtariEnv as AleEnv
from gymnasium import spaces

from agents.agent import ATARI_FRAMES, BaseAgent
from agents.changes import Changes
from agents.networks import images
from agents.settings import configurable
from agents.spaces import Array, Discrete, Spaces
from replay.errors import SettingError
from runner.config import agent_spaces, bindings, inheritance, registry
from runner.config.agent_names import AGENTS, agent_class
from runner.envs.atari_lib import AtariEnv
from runner.envs.factory import EnvFactory

_WIDEST_PIXEL_RANGE = 2**16  # A space with wider bounds means that it has none.


@configurable(fixed=("environment", "num_envs", "seed"))
def create_agent(
    environment: Any,
    agent_name: Annotated[Any, Changes.NEVER] = None,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    # The (low, high) of images. By default it is the space's.
    pixel_range: Annotated[Sequence[float] | None, Changes.NEVER] = None,
    # Whether images have their channels first. By default the shape tells.
    channels_first: Annotated[bool | None, Changes.NEVER] = None,
) -> BaseAgent:
    """The configured agent, for the spaces of one environment or of a vector of them."""
    if pixel_range is None:
        pixel_range = _stated_range(environment.observation_space)
    elif np.shape(pixel_range) != (2,) or not pixel_range[0] < pixel_range[1]:
        raise SettingError(f"create_agent.pixel_range is {pixel_range!r}, and must be (low, high).")
    agent, stated = agent_class(agent_name), agent_spaces.of_environment(environment)
    _require_kinds(agent, stated, environment)
    observation, action = stated
    given: dict[str, Any] = {"spaces": stated}
    if isinstance(observation, Array) and isinstance(action, Discrete):
        given = {
            "num_actions": action.n,
            "observation_shape": observation.shape,
            "observation_dtype": observation.dtype,
        }
    given |= {
        "num_envs": num_envs or getattr(environment, "num_envs", 1),
        "seed": seed,
        "pixel_range": pixel_range,
        "channels_first": channels_first,
    }
    # An agent takes Atari's frames for Atari, so it is told only where that would mislead it.
    is_atari = _is_atari(environment)
    if is_atari not in (None, observation == ATARI_FRAMES):
        given["is_atari"] = is_atari
    # A user's own constructor may not take the last three.
    given = {name: value for name, value in given.items() if value is not None}
    inheritance.hand_down()  # Python may have defined a class, or made a binding, since loading.
    _warn_of_overridden(agent, given)
    return agent(**inheritance.for_unregistered(agent) | given)


def takes_trees() -> bool:
    """Whether the agent that gin names takes a dictionary or a tuple as its observation."""
    name = bindings.value(create_agent, "agent_name")
    return getattr(AGENTS.get(name) if isinstance(name, str) else name, "takes_trees", False)


def _require_kinds(agent: type[BaseAgent], stated: Spaces, environment: Any) -> None:
    name = getattr(environment, "name", "the environment")
    if not isinstance(stated.action, agent.action_space):
        kind = "discrete" if agent.action_space is Discrete else "continuous"
        raise SettingError(
            f"{agent.__name__} needs {kind} actions, and {name} has {environment.action_space}."
        )
    if not (agent.takes_trees or isinstance(stated.observation, Array)):
        raise SettingError(
            f"{agent.__name__} takes one array as its observation, and {name} has "
            f"{environment.observation_space}. Wrap it in gymnasium.wrappers.FlattenObservation."
        )


def _is_atari(environment: Any) -> bool | None:
    """Whether the environment follows Atari's protocol, or None if only its spaces are known."""
    if isinstance(environment, EnvFactory):
        return environment.clips_rewards
    first = getattr(environment, "envs", [environment])[0]
    if isinstance(first, gymnasium.Env):
        return isinstance(first.unwrapped, AtariEnv | AleEnv)
    return getattr(environment, "is_atari", None)


def _warn_of_overridden(agent: type[BaseAgent], given: dict[str, Any]) -> None:
    """Names bindings that gin accepts on a user's subclass, and that `given` then replaces."""
    owner = registry.name_of(agent)
    for name, value in (bindings.of(owner) if owner else {}).items():
        if name in given and value not in (given[name], getattr(agent, name, None)):
            warnings.warn(
                f"{owner}.{name} has no effect: the runner sets it, to {given[name]}.", stacklevel=1
            )


def _stated_range(space: Any) -> tuple[float, float] | None:
    """The bounds of a space of images, if they say more than its dtype does."""
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return None
    low, high = float(space.low.min()), float(space.high.max())
    is_news = 0 < high - low < _WIDEST_PIXEL_RANGE and (low, high) != images.range_of(space.dtype)
    return (low, high) if is_news else None
