"""The actions that agents choose, and what a Gymnasium environment is given for them."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replay.errors import SettingError

ActionSpace = spaces.Discrete[Any] | spaces.Box


def for_agents(space: Space[Any], owner: object) -> ActionSpace:
    """A discrete space that counts from 0, or a Box of floats. It refuses any other space."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return space
    raise SettingError(
        f"The agents need discrete actions or a Box of floats, and {owner} has {space}."
    )


def for_environments(actions: Any, space: Any) -> Any:
    """An agent's actions [N, ...] in the environment's own `space`, and within its bounds."""
    if isinstance(space, spaces.Discrete):
        return np.add(actions, int(space.start))
    shaped = np.reshape(actions, (len(actions), *space.shape))
    return [np.array(action.clip(space.low, space.high), space.dtype) for action in shaped]


def random_actions(space: ActionSpace, count: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform actions [count, ...] for a probe. Where a Box has no bound, they stay near 0."""
    if isinstance(space, spaces.Discrete):
        return rng.integers(space.n, size=count)
    low = np.where(space.bounded_below, space.low, np.minimum(space.high, 1) - 2)
    high = np.where(space.bounded_above, space.high, np.maximum(low, -1) + 2)
    return rng.uniform(low, high, (count, *space.shape))
