"""When the loop stops, and which episodes count. Their fields are JSON, so they can be saved."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

# The scalars in the last info of each episode that has just ended, by the environment's index.
FinalInfos = Mapping[int, dict[str, float]]


class Episodes(NamedTuple):
    returns: list[float]
    lengths: list[int]


@dataclasses.dataclass
class Rule(abc.ABC):
    budget: int
    steps: int = 0  # Over all environments.
    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)

    evaluates: ClassVar[bool]

    @property
    @abc.abstractmethod
    def finished(self) -> bool: ...

    @property
    @abc.abstractmethod
    def spent(self) -> int:
        """How much of the budget is used."""

    def steps_left(self, num_envs: int) -> float:
        return math.inf

    @property
    def awaits_an_end(self) -> bool:
        return self.evaluates or self.steps >= self.budget

    @abc.abstractmethod
    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None: ...

    @abc.abstractmethod
    def record_infos(self, infos: FinalInfos) -> None: ...

    @abc.abstractmethod
    def episodes(self) -> Episodes: ...

    @abc.abstractmethod
    def info_means(self) -> dict[str, float]:
        """Each scalar's mean over those of `episodes()` whose last info had it."""


@dataclasses.dataclass
class TrainingSteps(Rule):
    """Counts episodes as they finish. With one environment, it lets the last one finish."""

    evaluates = False
    in_mid_episode: bool = False
    info_totals: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # Sum, count.

    @property
    def finished(self) -> bool:
        return self.steps >= self.budget and not self.in_mid_episode

    @property
    def spent(self) -> int:
        return self.steps

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        self.steps += steps
        self.returns += returns[ended].tolist()
        self.lengths += lengths[ended].tolist()
        self.in_mid_episode = len(ended) == 1 and not ended[0]

    def steps_left(self, num_envs: int) -> float:
        return self.budget - self.steps if self.steps < self.budget else math.inf

    def episodes(self) -> Episodes:
        return Episodes(self.returns, self.lengths)

    def record_infos(self, infos: FinalInfos) -> None:
        _add_up(self.info_totals, infos.values())

    def info_means(self) -> dict[str, float]:
        return _means(self.info_totals)


class ExactTrainingSteps(TrainingSteps):
    """Stops in mid-episode with one environment too."""

    @property
    def finished(self) -> bool:
        return self.steps >= self.budget


@dataclasses.dataclass
class _InStartOrder(Rule):
    """Numbers episodes as they start: taking the first to finish would favour short ones."""

    evaluates = True
    playing: list[int] = dataclasses.field(default_factory=list)  # Each environment's episode.
    leading: int = 0  # Episodes 0 … leading-1 have all ended,
    leading_steps: int = 0  # and took this many steps.
    infos: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # By episode.

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        self.playing = self.playing or [self._start() for _ in ended]
        self.steps += steps
        for env, episode in enumerate(self.playing):
            self.returns[episode], self.lengths[episode] = float(returns[env]), int(lengths[env])
            if ended[env]:
                self.playing[env] = self._start()
        first_unfinished = min(self.playing)
        self.leading_steps += sum(self.lengths[self.leading : first_unfinished])
        self.leading = first_unfinished

    def record_infos(self, infos: FinalInfos) -> None:
        for env, info in infos.items():
            self.infos[str(self.playing[env] if self.playing else env)] = info

    def info_means(self) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        counted = range(len(self.episodes().returns))
        _add_up(totals, (self.infos.get(str(episode), {}) for episode in counted))
        return _means(totals)

    def _start(self) -> int:
        self.returns.append(0.0)
        self.lengths.append(0)
        return len(self.returns) - 1

    def _first(self, count: int) -> Episodes:
        return Episodes(self.returns[:count], self.lengths[:count])

    @property
    def spent(self) -> int:
        """The steps played, had the episodes followed one another."""
        return self.leading_steps + sum(self.lengths[self.leading : self.leading + 1])

    def _count_ending_by(self, step: int) -> int:
        return sum(end <= step for end in itertools.accumulate(self.lengths[: self.leading]))


class EpisodeCount(_InStartOrder):
    """The first `budget` episodes."""

    @property
    def finished(self) -> bool:
        return self.leading >= self.budget

    @property
    def spent(self) -> int:
        return self.leading

    def episodes(self) -> Episodes:
        return self._first(min(self.budget, self.leading))


class EpisodesWithinSteps(_InStartOrder):
    """The episodes that fit in `budget` steps. If none does, as much of the first as fits."""

    @property
    def finished(self) -> bool:
        return self.spent >= self.budget

    def steps_left(self, num_envs: int) -> float:
        return (self.budget - self.spent) * num_envs

    def episodes(self) -> Episodes:
        return self._first(self._count_ending_by(self.budget) or 1)


class EpisodesPastSteps(_InStartOrder):
    """The Atari protocol's evaluation: up to the first episode to end at or past `budget` steps."""

    @property
    def finished(self) -> bool:
        return self.leading_steps >= self.budget

    def episodes(self) -> Episodes:
        return self._first(min(self._count_ending_by(self.budget - 1) + 1, self.leading))


def _add_up(totals: dict[str, list[float]], infos: Iterable[dict[str, float]]) -> None:
    for info in infos:
        for name, value in info.items():
            total, count = totals.get(name, (0.0, 0))
            totals[name] = [total + value, count + 1]


def _means(totals: dict[str, list[float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sorted(totals.items())}
