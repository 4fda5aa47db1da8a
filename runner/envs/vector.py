"""N environments stepped together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np

from agents.core.chunks import Chunk, CompiledStep
from replay.disk.storage import Tree
from replay.errors import SettingError

Info = Mapping[str, Any]
StepResult = tuple[Sequence[Any], Sequence[float], Sequence[bool], Sequence[Info]]

# Keys that a run's environments add to a step's info.
OWN_INFO = "levodopa/own_info"  # The info as the user's environment gave it.
UNNORMALIZED_REWARD = "levodopa/unnormalized_reward"  # From before NormalizeReward.
# No measures of an episode: two flags for the loop, and RecordEpisodeStatistics' wall-clock time.
_UNLOGGED = ("needs_reset", "game_continues", "episode/t")


class VectorEnv(Protocol):
    """N environments that step together. None restarts unasked.

    A step's *done* is terminal for the agent. In its info, `needs_reset` marks a truncation, and
    `game_continues` a done after which the same game goes on, as on the loss of a life.
    """

    num_envs: int

    def step(self, actions: Any) -> StepResult:
        """Returns observations, rewards, dones and infos, one of each per environment."""

    def reset(
        self, mask: Any = None, *, seeds: Sequence[int | None] | None = None
    ) -> Sequence[Any]:
        """Restarts the environments, except where `mask` is true. Returns all observations."""

    def close(self) -> None: ...


@runtime_checkable
class CompilableEnv(Protocol):
    """A `VectorEnv` that can also step inside a compiled program. Resets stay on the host."""

    def compiled(self) -> tuple[CompiledStep, Any] | None:
        """Its step and its state now, or None if it cannot on this machine."""

    def take_over(self, state: Any) -> None:
        """Continues from the state that a compiled program left."""


class RunEnv(VectorEnv, Protocol):
    """A `VectorEnv` that a run can seed, play in chunks, save and bring back."""

    @property
    def has_started(self) -> bool: ...

    def seed(self, seed: np.random.SeedSequence) -> None:
        """Reseeds the environments, at the latest from each one's next episode."""

    def compiled(self, cap: float = math.inf) -> tuple[CompiledStep, Any] | None:
        """The step to compile and its state now, or None if the host must take each step.

        `cap` is the length at which the loop truncates episodes.
        """

    def played(self, chunk: Chunk) -> None:
        """Takes over from the steps that a compiled program took."""

    def statistics(self) -> Tree:
        """The running moments of any normalising wrappers, pooled over the environments."""

    def load_statistics(self, statistics: Tree) -> None:
        """Gives every environment these moments. Call it before a reset of all of them."""

    def state(self) -> Tree: ...

    def restore(self, state: Tree, on_progress: Callable[[float], None]) -> Sequence[Any] | None:
        """Returns the saved observations, or None if it cannot get back to them."""


def episode_ends(dones: Sequence[bool], infos: Sequence[Info]) -> tuple[np.ndarray, np.ndarray]:
    """Returns which games are over, and which were truncated, both bool [N]."""
    continues = np.array([bool(info.get("game_continues")) for info in infos])
    truncated = np.array([bool(info.get("needs_reset")) for info in infos])
    return np.array(dones, bool) & ~continues, truncated


def named_scalars(info: Info, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The single numbers and flags in an info, in NumPy or JAX. Nested names are joined by "/"."""
    for key, value in info.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from named_scalars(value, f"{name}/")
        elif name not in _UNLOGGED and _is_scalar(value):
            yield name, value


def _is_scalar(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, int | float) or (kind in "biuf" and value.size == 1)


class SerialVectorEnv:
    """Steps Gymnasium environments, or ones whose step gives four values, one after another."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = list(envs)
        self.num_envs = len(self.envs)
        self.observation_space = getattr(self.envs[0], "observation_space", None)
        self.action_space = getattr(self.envs[0], "action_space", None)
        self._observations: list[Any] = [None] * self.num_envs

    def step(self, actions: Any) -> StepResult:
        results = [_step(env, action) for env, action in zip(self.envs, actions, strict=True)]
        observations, rewards, dones, infos = zip(*results, strict=True)
        self._observations = list(observations)
        return list(observations), rewards, dones, infos

    def reset(self, mask: Any = None, *, seeds: Sequence[int | None] | None = None) -> list[Any]:
        """Restarts the environments, except where `mask` is true. Returns all observations."""
        for index, env in enumerate(self.envs):
            if mask is None or not mask[index]:
                self._observations[index] = _reset(env, None if seeds is None else seeds[index])
        return list(self._observations)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _step(env: Any, action: Any) -> tuple[Any, Any, bool, Info]:
    result = env.step(action)
    if not isinstance(env, gymnasium.Env):
        observation, reward, done, info = result
    elif len(result) == 5:
        observation, reward, done, truncated, info = result
        info = {**info, "needs_reset": True} if _scalar(env, "truncated", truncated) else info
    else:
        raise SettingError(
            f"{env}: step must return (observation, reward, terminated, truncated, info)."
        )
    return observation, _scalar(env, "reward", reward), _scalar(env, "terminated", done), info


def _scalar(env: Any, name: str, value: Any) -> Any:
    if isinstance(value, int | float | np.generic):
        return value
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
        raise SettingError(f"{env}: {name} is {value!r}, and must be a single value.")
    return np.asarray(value).item()


def _reset(env: Any, seed: int | None) -> Any:
    if not isinstance(env, gymnasium.Env):
        return env.reset()
    result = env.reset(seed=seed)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise SettingError(f"{env}: reset must return (observation, info).")
    return result[0]
