"""Compares groups on one kind of return, on the same games and after as many frames.

A run that failed, diverged or is short changes neither the games nor the frames for the others.
"""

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

_Normalised = dict[str, dict[str, list[float]]]  # By group, then by game: each seed's score.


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
    frames = frames or _default_frames([r for g in groups for r in g.runs if kind in r.series])
    finals = [s for group in groups for s in _finals(group, kind, frames, notes)]

    normalised: _Normalised = {}
    for final in finals:
        if (game := final.run.game) in RANDOM_AND_HUMAN:
            value = float(scores.human_normalised(game, final.value))
            normalised.setdefault(final.group, {}).setdefault(game, []).append(value)
    games, shared = _on_shared_games(normalised, groups, kind, notes)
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
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > _MOST_FOR_ALL_PAIRS:
        pairs = pairs[: len(ranked) - 1]
    return Comparison(
        frames,
        finals,
        games,
        aggregates,
        thresholds,
        {label: scores.performance_profile(own, thresholds) for label, own in shared.items()},
        {(a, b): scores.probability_of_improvement(shared[a], shared[b]) for a, b in pairs},
    )


def _default_frames(runs: list[Run]) -> float:
    """The longest run's frames, unless most runs were planned to end a little earlier."""
    runs = [run for run in runs if run.state != "diverged"] or runs
    runs = [run for run in runs if run.game in RANDOM_AND_HUMAN] or runs
    runs = [run for run in runs if not run.is_published] or runs
    longest = max(run.frames[-1] for run in runs)
    return statistics.median_high(
        run.frames[-1] if run.state == "finished" else longest
        for run in runs
        if run.frames[-1] > longest / 2 or run.frames[-1] == longest
    )


def _finals(group: Group, kind: str, frames: float, notes: list[str]) -> list[Score]:
    """Each run's return in the iteration that ends nearest to `frames`."""
    finals = []
    for run in group.runs:
        if kind not in run.series or run.state == "diverged":
            continue
        known = np.flatnonzero(np.isfinite(run.series[kind]))
        nearest = known[np.abs(run.frames[known] - frames).argmin()]
        at, end = run.frames[nearest], run.frames[-1]
        is_aggregated, is_short = run.game in RANDOM_AND_HUMAN, end < _SHORTFALL * frames
        if is_short and run.state != "succeeded":
            if is_aggregated:
                notes.append(
                    f"Short: {run.source} ends before {frames:,.0f} frames, so it is not scored. "
                    f"--frames={end:.0f} would include it."
                )
                continue
            notes.append(f"Short: {run.source} is scored at its end, after {end:,.0f} frames.")
        elif not is_short and not _SHORTFALL * at <= frames <= at / _SHORTFALL:
            notes.append(
                f"{group.label} has no {kind} near {frames:,.0f} frames. Its nearest is used."
            )
        finals.append(Score(group.label, run, at, run.series[kind][nearest]))

    if 0 < len(finals) < len(group.runs) + len(group.lost):
        notes.append(
            f"{group.label} is scored on {len(finals)} of its {len(group.runs) + len(group.lost)} "
            "runs. If the others failed, that flatters it."
        )
    if finals and (end := max(s.run.frames[-1] for s in finals)) > frames / _SHORTFALL:
        notes.append(f"{group.label} goes on to {end:,.0f} frames, and is scored at {frames:,.0f}.")
    return finals


def _on_shared_games(
    normalised: _Normalised, groups: list[Group], kind: str, notes: list[str]
) -> tuple[list[str], _Normalised]:
    """The games that every scored group was meant to play, and the groups that have them all."""
    planned = [{run.game for run in g.runs + g.lost} for g in groups if g.label in normalised]
    scored = [set(by_game).intersection(*planned) for by_game in normalised.values()]
    games = sorted(max(scored, key=lambda own: (len(own), scored.count(own)), default=()))
    if partial := sorted({game for own in normalised.values() for game in own} - set(games)):
        notes.append(
            f"Not every group has a {kind} on {', '.join(partial)}, so no aggregate counts it."
        )
    shared = {}
    for label, own in normalised.items():
        if lacking := [game for game in games if game not in own]:
            notes.append(
                f"Left out: {label} has no score on {', '.join(lacking)}, so no aggregate."
            )
        elif games:
            shared[label] = {game: own[game] for game in games}
    return games, shared
