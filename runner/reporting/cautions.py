"""The notes on what groups lack or mix, and the order in which all notes are shown."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from runner.reporting import atari100k, groups
from runner.reporting.groups import Group
from runner.reporting.runs import ATARI, EVALUATION, NOT_STARTED, PLASTICITY_PROBE, Run


def about(grouped: list[Group]) -> list[str]:
    return [
        *_missing(grouped),
        *_mixed_protocols(grouped),
        *_mixed_sources(grouped),
        *_copies(grouped),
        *_shared_parents(grouped),
        *_without_100k_score(grouped),
    ]


def _missing(grouped: list[Group]) -> Iterator[str]:
    """The seeds that a group has on some of its games, and not on others."""
    for group in grouped:
        seeds = {run.seed for run in group.runs if run.seed is not None}
        for game, present in group.games.items():
            if lacking := sorted(seeds - {run.seed for run in present}):
                yield f"Missing: {group.label} on {game} lacks the seeds {lacking}."


def _mixed_protocols(grouped: list[Group]) -> Iterator[str]:
    if {ATARI, atari100k.NAME} <= {run.benchmark for group in grouped for run in group.runs}:
        yield "Atari 100k is another protocol than that of the other runs, so it is scored apart."
    for by_group in groups.panels(grouped).values():
        protocols = {label: runs[0].protocol for label, runs in by_group.items()}
        for name in dict.fromkeys(itertools.chain(*protocols.values())):
            labels: dict[str, list[str]] = {}
            for label, protocol in protocols.items():
                if protocol:
                    labels.setdefault(str(protocol.get(name, "as in training")), []).append(label)
            if len(labels) > 1:
                sides = "; ".join(f"{v} for {' and '.join(same)}" for v, same in labels.items())
                yield f"Mixed protocols, so scores are not comparable: {name} is {sides}."
    if len(grouped) > 1 and (unknown := [g.label for g in grouped if not g.runs[0].protocol]):
        yield f"The protocol is not recorded, and so not checked, for {'; '.join(unknown)}."


def _mixed_sources(grouped: list[Group]) -> Iterator[str]:
    """Code and data that differ. Seeds may each have data of their own, so this splits no group."""
    for group in grouped:
        for name, firsts in _disagreements(group.runs, lambda run: run.modules):
            first, other, *_ = firsts.values()
            yield f"Mixed code in a group: {name} differs in {first.source} and {other.source}."
        for game, seeds in group.games.items():
            for name, firsts in _disagreements(seeds, lambda run: run.inputs):
                values = ", ".join(sorted(firsts))
                yield f"The seeds of {group.label} on {game} differ in {name}: {values}."
    runs = [run for group in grouped for run in group.runs]
    for name, firsts in _disagreements(runs, lambda run: run.inputs):
        if name.startswith(PLASTICITY_PROBE):
            sides = "; ".join(f"{method} in {run.source}" for method, run in firsts.items())
            yield f"Mixed probes, so plasticity is not comparable: {sides}."


def _disagreements(
    runs: list[Run], entries: Callable[[Run], dict[str, str]]
) -> Iterator[tuple[str, dict[str, Run]]]:
    """Each name with several values in the runs' `entries`, and the first run of each value."""
    firsts: dict[str, dict[str, Run]] = {}
    for run in runs:
        for name, value in entries(run).items():
            firsts.setdefault(name, {}).setdefault(value, run)
    return ((name, by_value) for name, by_value in firsts.items() if len(by_value) > 1)


def _shared_parents(grouped: list[Group]) -> Iterator[str]:
    for group in grouped:
        for game, seeds in group.games.items():
            parents = [run.fork.parent_seed for run in seeds if run.fork]
            if len(set(parents)) < len(parents):
                yield (
                    f"Some seeds of {group.label} on {game} share a parent, so its intervals "
                    "understate how runs differ."
                )


def _without_100k_score(grouped: list[Group]) -> Iterator[str]:
    for run in (run for group in grouped for run in group.runs):
        if run.is_atari_100k and EVALUATION not in run.series:
            yield f"{run.source} has no evaluation, and so no score of Atari 100k."


def _copies(grouped: list[Group]) -> Iterator[str]:
    """Dopamine's logs record no seed, so only their returns can show a run that is there twice."""
    first: dict[tuple[str, bytes], Run] = {}
    for run in (run for group in grouped for run in group.runs):
        if run.seed is None and not run.is_published:
            key = run.game, np.hstack(list(run.series.values())).tobytes()
            if first.setdefault(key, run) is not run:
                yield f"{run.source} has the very returns of {first[key].source}. Both are counted."


def urgency(note: str) -> int:
    """Runs that went wrong come first, and last the many that a sweep has yet to start."""
    if note.startswith(("Diverged:", "Failed:", "Left out:", "Mixed")):
        return 0
    return 2 if note.endswith(NOT_STARTED) else 1
