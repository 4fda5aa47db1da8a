"""Notes on the seeds that a group lacks, and on what its seeds share or do not share."""

from runner.reporting.grouping.groups import Group
from runner.reporting.notes import Notes, Topic
from runner.reporting.runs import EVALUATION


def describe(group: Group, notes: Notes) -> None:
    seeds = {run.seed for run in group.runs if run.seed is not None}
    for game, runs in group.games.items():
        subject = f"{group.label} on {game}"
        if lacking := sorted(seeds - {run.seed for run in runs}):
            notes.add(Topic.MISSING, f"{subject} lacks the seeds {lacking}.")
        # Each seed may have a dataset of its own, so this splits no group.
        for name in dict.fromkeys(name for run in runs for name in run.inputs):
            values = sorted({run.inputs[name] for run in runs if name in run.inputs})
            if len(values) > 1:
                notes.add(
                    Topic.INPUTS, f"The seeds of {subject} differ in {name}: {', '.join(values)}."
                )
        ancestors = [run.forks[0].parent_seed for run in runs if run.forks]
        if len(set(ancestors)) < len(ancestors):
            notes.add(
                Topic.SCORES,
                f"Some seeds of {subject} share a parent, so its intervals hold for those parents.",
            )
    for run in group.runs:
        if run.is_atari_100k and EVALUATION not in run.returns and run.state != "diverged":
            notes.add(
                Topic.NOT_SCORED, f"{run.source} has no evaluation, and so no score of Atari 100k."
            )
