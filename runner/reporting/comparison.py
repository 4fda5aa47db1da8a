"""Compares groups on one kind of return, on the same games and after as many frames."""

import dataclasses
import itertools
import statistics

import numpy as np

from runner.envs.games import RANDOM_AND_HUMAN
from runner.reporting import scores
from runner.reporting.groups import Group
from runner.reporting.runs import Run
from runner.reporting.scores import Estimate

_MOST_FOR_ALL_PAIRS = 5
_PROFILE_POINTS = 41
_SHORTFALL = 0.9  # Iterations overrun a little, and differently in each run.


@dataclasses.dataclass(frozen=True)
class Score:
    group: str
    run: Run
    frames: float
    value: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """All but `finals` is empty if the groups share no game that has a human score."""

    frames: float
    finals: list[Score]
    games: list[str]
    aggregates: dict[str, dict[str, Estimate]]  # By group, then by measure.
    thresholds: np.ndarray
    profiles: dict[str, Estimate]
    improvements: dict[tuple[str, str], Estimate]  # Of the first over the second.


def compare(groups: list[Group], kind: str, frames: float | None, notes: list[str]) -> Comparison:
    groups = [group for group in groups if any(kind in run.series for run in group.runs)]
    frames = frames or _common_reach(groups, kind)
    finals = [s for group in groups for s in _finals(group, kind, frames, notes)]

    normalised: dict[str, dict[str, list[float]]] = {}
    for final in finals:
        if (game := final.run.game) in RANDOM_AND_HUMAN:
            value = float(scores.human_normalised(game, final.value))
            normalised.setdefault(final.group, {}).setdefault(game, []).append(value)
    played = sorted({game for by_game in normalised.values() for game in by_game})
    games = [game for game in played if all(game in by_game for by_game in normalised.values())]
    if partial := [game for game in played if game not in games]:
        notes.append(
            f"Not every group has a {kind} on {', '.join(partial)}, so no aggregate counts it."
        )
    shared = {label: {g: own[g] for g in games} for label, own in normalised.items() if games}
    for label, own in shared.items():
        counts = {len(seeds) for seeds in own.values()}
        if 1 in counts:
            notes.append(f"{label} has one seed on some game, so its aggregates have no interval.")
        elif len(counts) > 1:
            notes.append(f"{label} has more seeds on some games, which weigh more in its IQM.")

    aggregates = {label: scores.aggregate(own) for label, own in shared.items()}
    pooled = [value for own in shared.values() for seeds in own.values() for value in seeds] or [0]
    top = max(np.quantile(pooled, 0.9), min(max(pooled), 2), 0.01)
    thresholds = np.linspace(min(0, np.quantile(pooled, 0.02)), 1.05 * top, _PROFILE_POINTS)
    ranked = sorted(shared, key=lambda label: -aggregates[label]["IQM"].value)
    pairs = itertools.combinations(ranked, 2)
    if len(ranked) > _MOST_FOR_ALL_PAIRS:
        pairs = itertools.islice(pairs, len(ranked) - 1)  # type: ignore[assignment]
    return Comparison(
        frames,
        finals,
        games,
        aggregates,
        thresholds,
        {label: scores.performance_profile(own, thresholds) for label, own in shared.items()},
        {(a, b): scores.probability_of_improvement(shared[a], shared[b]) for a, b in pairs},
    )


def _common_reach(groups: list[Group], kind: str) -> float:
    """As far as half the runs of every group have come. Those with human scores decide."""
    having = [[run for run in group.runs if kind in run.series] for group in groups]
    scored = [[run for run in runs if run.game in RANDOM_AND_HUMAN] for runs in having]
    return min(
        statistics.median_low(run.frames[-1] for run in runs)
        for runs in (scored if any(scored) else having)
        if runs
    )


def _finals(group: Group, kind: str, frames: float, notes: list[str]) -> list[Score]:
    """Each run's return in the iteration that ends nearest to `frames`."""
    finals = []
    for run in group.runs:
        if kind not in run.series:
            continue
        known = np.flatnonzero(np.isfinite(run.series[kind]))
        nearest = known[np.abs(run.frames[known] - frames).argmin()]
        at = run.frames[nearest]
        is_scored = run.game in RANDOM_AND_HUMAN
        if is_scored and run.frames[-1] < _SHORTFALL * frames:
            notes.append(f"{run.source} ends before {frames:,.0f} frames, so it is not scored.")
            continue
        if is_scored and not _SHORTFALL * at <= frames <= at / _SHORTFALL:
            notes.append(
                f"{group.label} has no {kind} near {frames:,.0f} frames. Its nearest is used."
            )
        finals.append(Score(group.label, run, at, run.series[kind][nearest]))
    return finals
