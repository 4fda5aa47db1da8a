"""Trains games x seeds x settings, here or on Slurm. The same command again does what is left.

Example:
  python -m runner.sweep --gin_files=configs/rainbow.gin --games=atari5 --seeds=0-2 \\
    --grid='RainbowAgent.update_horizon=[1, 3]' --jobs=2
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from replay.errors import MissingFileError, SettingError, UserError
from runner import cli
from runner.output import console
from runner.runs.writing import writing_to
from runner.sweeps import grid, local, manifest, planning, slurm, status
from runner.sweeps.manifest import PlannedRun


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.gin()
    values.text(
        "games", "Between commas: games, atari57, atari100k, atari5. Default: the config's."
    )
    values.text("seeds", "Such as 0,1,2 or 0-4. Default: the config's.")
    values.texts("grid", "A binding with a list of values, such as 'DQNAgent.gamma=[0.9, 0.99]'.")
    values.text("base_dir", "The sweep's directory. Default: runs/<config>.")
    values.count("jobs", "The most runs at once. Default: 1 here, and no cap on Slurm.")
    values.switch("status", "Show each run's state, progress and last error, and start nothing.")
    values.switch("dry_run", "Check the configs, list the runs or the batch script, write nothing.")
    values.switch("slurm", "Submit a job array. A job that is preempted or times out is requeued.")
    values.text("slurm_partition", "Default: the cluster's.")
    values.text("slurm_time", "For each job, as sbatch takes it.", default="24:00:00")
    values.count("slurm_cpus", "For each job.", default=4)
    values.text("slurm_mem", "For each job, such as 32G or 500M. A bare number is GB.", default="8")
    values.text("slurm_gpus", "For each job, such as 1 or a100:1.", default="0")
    values.texts("slurm_option", "Another sbatch option, such as account=lab.")
    return values


def _sweep(options: flags.FlagValues) -> None:
    files, bindings = cli.gin_inputs(options)
    if not (files or bindings or (options.status and options.base_dir)):
        raise SettingError("Name a gin file, as in --gin_files=configs/rainbow.gin. See --help.")
    root = cli.path(options.base_dir) if options.base_dir else Path("runs", cli.config_name(files))
    earlier = manifest.read(root)
    if options.status:
        if not earlier:
            raise MissingFileError(f"{root} holds no sweep: it has no {manifest.FILE_NAME}.")
        status.show(_statuses(root, list(earlier.values())))
        return

    resources = _slurm_resources(options)
    executor = slurm.executor(root, resources) if resources and not options.dry_run else None
    planned = planning.plan(
        root,
        files,
        bindings,
        [None] if options.games is None else grid.games(cli.unquote(options.games)),
        None if options.seeds is None else grid.seeds(cli.unquote(options.seeds)),
        grid.axes(list(map(cli.unquote, options.grid))),
    )
    runs = [
        dataclasses.replace(run, slurm_job=earlier.get(run.folder, run).slurm_job)
        for run in planned
    ]
    statuses = _statuses(root, runs)
    # Here, a run that is going is waited for, so that the command ends when the sweep has.
    # One that diverged would do so again, since a run is a function of its settings.
    left_alone = ("done", "diverged", "queued", *["running"] * bool(resources))
    due = [run for run in runs if statuses[run.folder].state not in left_alone]
    console.say(f"{len(due):,} of {console.counted(len(runs), 'run')} to be started, in {root}")
    if options.dry_run:
        if resources:
            print(slurm.batch_script(root, len(due), resources))
        else:
            status.show(statuses)
        return

    with writing_to(root, ".sweep.lock"):
        restarted = {run.folder for run in due}  # Their earlier jobs no longer speak for them.
        runs = [
            new if new.folder in restarted else old for new, old in zip(planned, runs, strict=True)
        ]
        manifest.add(root, runs)
        if executor:
            for array in slurm.submit(executor, root, due):
                manifest.add(root, array)
                jobs = console.counted(len(array), "job")
                console.say(f"Submitted {jobs}, from {array[0].slurm_job} on.")
            return
        local.run(root, due, options.jobs or 1)
    status.show(statuses := _statuses(root, runs))
    if left := sum(each.state not in ("done", "queued") for each in statuses.values()):
        diverged = sum(each.state == "diverged" for each in statuses.values())
        raise UserError(
            f"{console.counted(left, 'run')} did not finish. Each has a train.log in its directory."
            + f" {diverged:,} diverged, and will not be started again." * bool(diverged)
        )


def _statuses(root: Path, runs: list[PlannedRun]) -> dict[str, status.Status]:
    jobs = slurm.job_states(root, runs)
    return {run.folder: status.of(root, run, jobs.get(run.slurm_job or "")) for run in runs}


def _slurm_resources(options: flags.FlagValues) -> slurm.Resources | None:
    if not options.slurm:
        if given := [n for n in options if n.startswith("slurm_") and options[n].present]:
            raise SettingError(f"--{given[0]} needs --slurm.")
        return None
    return slurm.Resources(
        minutes=slurm.minutes(cli.unquote(options.slurm_time)),
        cpus=options.slurm_cpus,
        memory=slurm.memory(cli.unquote(options.slurm_mem)),
        gpus=slurm.gpus(cli.unquote(options.slurm_gpus)),
        at_once=options.jobs,
        partition=options.slurm_partition,
        options=options.slurm_option,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _sweep, arguments)


if __name__ == "__main__":
    sys.exit(main())
