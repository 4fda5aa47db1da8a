"""When the loop stops, and which episodes count. Their fields are JSON, so they can be saved."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from agents.core.episodes import EndedEpisodes, RunningEpisodes

MOST_LISTED = 5_000  # A phase lists only its last episodes one by one. All count in its means.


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
        return self.budget - self.steps if self.steps < self.budget else math.inf

    @property
    def ends_left(self) -> float:
        return math.inf if self.steps < self.budget else 1

    @abc.abstractmethod
    def record(self, ended: EndedEpisodes, running: RunningEpisodes, steps: int) -> None: ...

    @property
    def num_episodes(self) -> int:
        return len(self.episodes().returns)

    def average_return(self) -> float | None:
        return float(np.mean(returns)) if (returns := self.episodes().returns) else None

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
    unlisted: int = 0  # The episodes before those in `returns` and `lengths`,
    unlisted_return: float = 0.0  # and the sum of their returns.

    @property
    def finished(self) -> bool:
        return self.steps >= self.budget and not self.in_mid_episode

    @property
    def spent(self) -> int:
        return self.steps

    def record(self, ended: EndedEpisodes, running: RunningEpisodes, steps: int) -> None:
        self.steps += steps
        self.in_mid_episode = len(running.lengths) == 1 and bool(running.lengths[0])
        if not len(ended.returns):
            return
        returns = np.concatenate([self.returns, ended.returns])
        self.unlisted += len(dropped := returns[:-MOST_LISTED])
        self.unlisted_return = _sum_in_order(self.unlisted_return, dropped)
        self.returns = returns[-MOST_LISTED:].tolist()
        self.lengths = (self.lengths + ended.lengths[-MOST_LISTED:].tolist())[-MOST_LISTED:]
        for name, values in ended.infos.items():
            if len(finite := values[np.isfinite(values)]):
                total, count = self.info_totals.get(name, (0.0, 0))
                self.info_totals[name] = [_sum_in_order(total, finite), count + len(finite)]

    def episodes(self) -> Episodes:
        return Episodes(self.returns, self.lengths)

    @property
    def num_episodes(self) -> int:
        return self.unlisted + len(self.returns)

    def average_return(self) -> float | None:
        if not self.returns:
            return None
        return float((self.unlisted_return + np.sum(self.returns)) / self.num_episodes)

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

    def record(self, ended: EndedEpisodes, running: RunningEpisodes, steps: int) -> None:
        self.playing = self.playing or [self._start() for _ in running.lengths]
        self.steps += steps
        for index, env in enumerate(ended.envs.tolist()):
            episode, self.playing[env] = self.playing[env], self._start()
            self.returns[episode] = float(ended.returns[index])
            self.lengths[episode] = int(ended.lengths[index])
            info = {name: float(values[index]) for name, values in ended.infos.items()}
            if finite := {name: value for name, value in info.items() if math.isfinite(value)}:
                self.infos[str(episode)] = finite
        so_far = zip(self.playing, running.returns.tolist(), running.lengths.tolist(), strict=True)
        for episode, score, length in so_far:
            self.returns[episode], self.lengths[episode] = score, length
        first_unfinished = min(self.playing)
        self.leading_steps += sum(self.lengths[self.leading : first_unfinished])
        self.leading = first_unfinished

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

    def steps_left(self, num_envs: int) -> float:
        return math.inf

    @property
    def ends_left(self) -> float:
        return max(self.budget - (len(self.returns) - len(self.playing)), 1)

    def episodes(self) -> Episodes:
        return self._first(min(self.budget, self.leading))


class EpisodesWithinSteps(_InStartOrder):
    """The episodes that fit in `budget` steps. If none does, as much of the first as fits."""

    @property
    def finished(self) -> bool:
        return self.spent >= self.budget

    def steps_left(self, num_envs: int) -> float:
        if self.steps < self.budget:
            return self.budget - self.steps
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


def _sum_in_order(total: float, values: np.ndarray) -> float:
    """Adds one value after another, so that no rounding depends on where chunks end."""
    return float(np.cumsum(np.append(total, values))[-1])


def _add_up(totals: dict[str, list[float]], infos: Iterable[dict[str, float]]) -> None:
    for info in infos:
        for name, value in info.items():
            total, count = totals.get(name, (0.0, 0))
            totals[name] = [total + value, count + 1]


def _means(totals: dict[str, list[float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sorted(totals.items())}
