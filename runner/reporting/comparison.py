"""Compares groups on one benchmark and kind of return, on the same games and after as many frames.

A run that failed, diverged or is short changes neither the games nor the frames for the others.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Collection

import numpy as np

from runner.config.resolved_config import whole_number
from runner.reporting import atari100k, normalisation, scores
from runner.reporting.groups import Group
from runner.reporting.normalisation import HUMAN, Normalisation
from runner.reporting.runs import ATARI, EVALUATION, OTHER, RETURNS, STANDARD_PROTOCOL, Run
from runner.reporting.scores import Estimate

_MOST_FOR_ALL_PAIRS = 5
_PROFILE_POINTS = 41
_SHORTFALL = 0.9  # Iterations overrun a little, and differently in each run.
_MOST_100K_OVERRUN = 1.01  # Vector steps overshoot a budget.

_Normalised = dict[str, dict[str, list[float]]]  # By group, then by game: each seed's score.


@dataclasses.dataclass(frozen=True)
class Score:
    group: str
    run: Run
    frames: float
    value: float
    normalised: float | None  # None if no aggregate may count it.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`games` and the estimates are empty if the groups share no game that can be normalised."""

    frames: float
    finals: list[Score]
    games: list[str]
    aggregates: dict[str, dict[str, Estimate]]  # By group, then by measure.
    thresholds: np.ndarray
    profiles: dict[str, Estimate]
    improvements: dict[tuple[str, str], Estimate]  # Of the first over the second.
    kind: str
    benchmark: str
    normalisation: Normalisation
    is_100k_score: bool  # Whether these are the scores that Atari 100k defines.
    published: dict[str, dict[str, Estimate]]  # Then, its published agents' aggregates.
    atari5: dict[str, Estimate]  # The 57-game median, by group.


def compare_all(
    groups: list[Group], frames: float | None, table: Normalisation | None, notes: list[str]
) -> dict[str, Comparison]:
    """By kind of return for the first benchmark, and as "<kind>, <benchmark>" for any other."""
    runs = [run for group in groups for run in group.runs]
    order = (ATARI, atari100k.NAME, OTHER)
    runs.sort(key=lambda run: (run.is_published, order.index(run.benchmark)))
    found = {}
    for place, benchmark in enumerate(dict.fromkeys(run.benchmark for run in runs)):
        parts = [group.within(benchmark) for group in groups]
        for kind in RETURNS:
            if having := [part for part in parts if any(kind in r.series for r in part.runs)]:
                title = f"{kind}, {benchmark}" if place else kind
                found[title] = _compare(having, kind, frames, table, notes)
    return found


def _compare(
    groups: list[Group],
    kind: str,
    frames: float | None,
    table: Normalisation | None,
    notes: list[str],
) -> Comparison:
    runs = [run for group in groups for run in group.runs if kind in run.series]
    benchmark = runs[0].benchmark
    scale = _normalisation(runs, kind, table)
    counted = _counted_games(runs, scale, notes)
    is_100k = benchmark == atari100k.NAME
    if is_100k:
        frames = _frames_of_100k(runs, kind, frames, counted)
    is_100k_score = is_100k and kind == EVALUATION and frames == atari100k.FRAMES
    frames = frames or _default_frames(runs, counted)

    finals = []
    for group in groups:
        own_finals = []
        for run in group.runs:
            if kind not in run.series or run.state == "diverged":
                continue
            if is_100k_score:
                at, pools = _final_100k_iteration(run, notes), True
            else:
                at, pools = _nearest_iteration(group, run, kind, frames, counted, notes)
            if at is not None:
                value = run.series[kind][at]
                scaled = scale.apply(run.game, value) if pools and run.game in counted else None
                own_finals.append(Score(group.label, run, run.frames[at], value, scaled))
        _note_coverage(group, own_finals, frames, counted, notes)
        finals += own_finals

    normalised: _Normalised = {}
    for final in finals:
        if final.normalised is not None:
            by_game = normalised.setdefault(final.group, {})
            by_game.setdefault(final.run.game, []).append(final.normalised)
    games, shared = _on_shared_games(normalised, groups, kind, notes)
    for label, own in shared.items():
        counts = {len(seeds) for seeds in own.values()}
        if 1 in counts:
            notes.append(f"{label} has one seed on some game, so its aggregates have no interval.")
        elif len(counts) > 1:
            notes.append(f"{label} has more seeds on some games, which weigh more in its IQM.")

    aggregates = {label: scores.aggregate(own) for label, own in shared.items()}
    if scale.is_raw:  # It is the gap to a score of 1, which a raw return gives no meaning.
        for measures in aggregates.values():
            del measures["optimality gap"]
    thresholds = _thresholds(shared, scale)
    ranked = sorted(shared, key=lambda label: -aggregates[label]["IQM"].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > _MOST_FOR_ALL_PAIRS:
        pairs = pairs[: len(ranked) - 1]
    return Comparison(
        frames=frames,
        finals=finals,
        games=games,
        aggregates=aggregates,
        thresholds=thresholds,
        profiles={
            name: scores.performance_profile(own, thresholds) for name, own in shared.items()
        },
        improvements={
            (a, b): scores.probability_of_improvement(shared[a], shared[b]) for a, b in pairs
        },
        kind=kind,
        benchmark=benchmark,
        normalisation=scale,
        is_100k_score=is_100k_score,
        published=atari100k.aggregates(games, scale) if is_100k_score else {},
        atari5=_atari5(normalised, groups) if scale.is_human else {},
    )


def _normalisation(runs: list[Run], kind: str, table: Normalisation | None) -> Normalisation:
    """One scale for all the games, as scores on different scales cannot be pooled."""
    if table and any(run.game in table.anchors for run in runs):
        return table
    if runs[0].benchmark != OTHER:
        return HUMAN
    returns: dict[str, list[np.ndarray]] = {}
    for run in (run for run in runs if not run.tasks):
        returns.setdefault(run.game, []).append(run.series[kind][np.isfinite(run.series[kind])])
    return normalisation.from_returns({game: np.hstack(own) for game, own in returns.items()})


def _counted_games(runs: list[Run], scale: Normalisation, notes: list[str]) -> set[str]:
    """The games that an aggregate may count. The others are named."""
    games = {run.game for run in runs if not run.tasks}
    counted = games & scale.anchors.keys()
    lack = "No human score" if scale.is_human else f"No {scale.name} score"
    left_out = {"Several tasks": {run.game for run in runs if run.tasks}, lack: games - counted}
    if runs[0].benchmark == atari100k.NAME and (usual := counted & set(atari100k.GAMES)):
        left_out["Not among the 26 games of Atari 100k"], counted = counted - usual, usual
    for reason, names in left_out.items():
        if names:
            notes.append(f"{reason}, so in no aggregate: {', '.join(sorted(names))}.")
    return counted


def _thresholds(shared: _Normalised, scale: Normalisation) -> np.ndarray:
    """The scores [_PROFILE_POINTS] at which a profile is drawn."""
    pooled = [value for own in shared.values() for seeds in own.values() for value in seeds] or [0]
    if scale.is_raw:
        margin = 0.05 * (np.ptp(pooled) or 1)
        return np.linspace(min(pooled) - margin, max(pooled) + margin, _PROFILE_POINTS)
    top = max(np.quantile(pooled, 0.9), min(max(pooled), 2), 0.01)
    return np.linspace(min(0, np.quantile(pooled, 0.02)), 1.05 * top, _PROFILE_POINTS)


def _atari5(normalised: _Normalised, groups: list[Group]) -> dict[str, Estimate]:
    sticky = {g.label for g in groups if all(run.protocol.get("sticky_actions") for run in g.runs)}
    return {
        label: scores.atari5_median(own)
        for label, own in normalised.items()
        if label in sticky and own.keys() >= scores.ATARI5_WEIGHTS.keys()
    }


def _frames_of_100k(
    runs: list[Run], kind: str, asked: float | None, counted: Collection[str]
) -> float:
    """Frames that no run comes near are meant for another benchmark, whose runs are longer."""
    longest = max(run.frames[-1] for run in runs)
    is_extended = longest > atari100k.FRAMES / _SHORTFALL
    if asked and (asked < atari100k.FRAMES or (is_extended and _SHORTFALL * asked <= longest)):
        return asked
    if kind == EVALUATION or is_extended:
        return atari100k.FRAMES
    return _default_frames(runs, counted)


def _default_frames(runs: list[Run], counted: Collection[str]) -> float:
    """The longest run's frames, unless most runs were planned to end a little earlier."""
    runs = [run for run in runs if run.state != "diverged"] or runs
    runs = [run for run in runs if run.game in counted] or runs
    runs = [run for run in runs if not run.is_published] or runs
    longest = max(run.frames[-1] for run in runs)
    return statistics.median_high(
        run.frames[-1] if run.state == "finished" else longest
        for run in runs
        if run.frames[-1] > longest / 2 or run.frames[-1] == longest
    )


def _nearest_iteration(
    group: Group, run: Run, kind: str, frames: float, counted: Collection[str], notes: list[str]
) -> tuple[int | None, bool]:
    """The iteration with a return that ends nearest to `frames`, and whether it may be pooled."""
    known = np.flatnonzero(np.isfinite(run.series[kind]))
    nearest = int(known[np.abs(run.frames[known] - frames).argmin()])
    at, end = run.frames[nearest], run.frames[-1]
    is_short = end < _SHORTFALL * frames
    if run.fork and nearest <= run.fork.iteration:
        notes.append(
            f"Left out: {run.source} has only its parent's {kind} by {frames:,.0f} frames."
        )
        return None, False
    if is_short and run.state != "succeeded":
        if run.game in counted:
            notes.append(
                f"Short: {run.source} ends before {frames:,.0f} frames, so no aggregate counts it. "
                f"--frames={end:.0f} would include it."
            )
        else:
            notes.append(f"Short: {run.source} is scored at its end, after {end:,.0f} frames.")
        return None if run.game in HUMAN.anchors else nearest, False
    if not is_short and not _SHORTFALL * at <= frames <= at / _SHORTFALL:
        notes.append(f"{group.label} has no {kind} near {frames:,.0f} frames. Its nearest is used.")
    return nearest, True


def _final_100k_iteration(run: Run, notes: list[str]) -> int | None:
    """The iteration whose evaluation is the score of Atari 100k. No other can stand in."""
    scored = np.flatnonzero((run.frames >= atari100k.FRAMES) & np.isfinite(run.series[EVALUATION]))
    if not scored.size:
        notes.append(f"Short: {run.source} has no evaluation after 100,000 steps, and so no score.")
        return None
    end = run.frames[at := int(scored[0])]
    if run.fork and (run.frames[: run.fork.iteration + 1] >= atari100k.FRAMES).any():
        notes.append(
            f"Left out: {run.source} has only its parent's score of Atari 100k. "
            "--frames compares it later."
        )
        return None
    if end > _MOST_100K_OVERRUN * atari100k.FRAMES:
        notes.append(
            f"Left out: {run.source} trained for {end / 4:,.0f} steps, which is no score of Atari "
            "100k. Runner.finish_episodes = False stops on time."
        )
        return None
    if (count := run.evaluation_episodes[at]) not in (0, atari100k.EVALUATION_EPISODES):
        notes.append(f"Flagged: {run.source} is scored on {count} games, not on 100.")
    noops = run.protocol.get("max_start_noops in evaluation", run.protocol.get("max_start_noops"))
    if str(noops) == "0":
        notes.append(f"Flagged: {run.source} starts games with no no-ops, so they hardly differ.")
    if (count := whole_number(run.settings.get("Runner.num_envs", "1"))) != 1:
        notes.append(f"Flagged: {run.source} trains in {count} environments, not in one.")
    usual = STANDARD_PROTOCOL["max_steps_per_episode"]
    if (cap := run.protocol.get("max_steps_per_episode", usual)) != usual:
        notes.append(f"Flagged: {run.source} cuts games at {cap} steps, not at {usual}.")
    if "Runner.init_from" in run.inputs:
        notes.append(f"Flagged: {run.source} began with trained weights, unlike published agents.")
    return at


def _note_coverage(
    group: Group, finals: list[Score], frames: float, counted: Collection[str], notes: list[str]
) -> None:
    scored = sum(s.normalised is not None or s.run.game not in counted for s in finals)
    if 0 < scored < (planned := len(group.runs) + len(group.lost)):
        notes.append(
            f"{group.label} is scored on {scored} of its {planned} runs. "
            "If the others failed, that flatters it."
        )
    if finals and (end := max(s.run.frames[-1] for s in finals)) > frames / _SHORTFALL:
        notes.append(f"{group.label} goes on to {end:,.0f} frames, and is scored at {frames:,.0f}.")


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
