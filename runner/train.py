"""Trains an agent. The same command again resumes it.

Example:
  python -m runner.train --gin_files=configs/rainbow.gin --game=Pong
"""

import datetime
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from replay.errors import SettingError
from runner import cli
from runner.config import flag_bindings
from runner.config.bindings import bind
from runner.output import console
from runner.pack import Pack
from runner.run_experiment import Runner, create_fork, create_runner, load_gin_configs
from runner.runs import failures
from runner.runs.run_directory import seed_folder

_NOT_WITH_FORKS = ("game", "replay_dir", "init_from", "init_iteration", "freeze_torso", "debug")


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.gin()
    values.text("base_dir", "The run's directory. Default: runs/<config>/<game>/seed_<n>.")
    values.text(
        "game",
        "An Atari game, one of MinAtar's with its presets, or a Gymnasium id with CartPole's.",
    )
    values.count("seed", "Decides all that is random in the run. Default: 0.", least=0)
    values.text("seeds", "Train these in one process, each in <base_dir>/seed_<n>: 0-4 or 1,3,7.")
    values.text("fork_from", "Go on from this run's whole state, with its settings and any given.")
    values.count("fork_iteration", "With --fork_from: after which. Default: the latest.", least=0)
    values.text("replay_dir", "Train offline on a run's kept replay, or on Dopamine shards.")
    values.text("init_from", "Start from the weights of this run, ours or Dopamine's.")
    values.text("init_iteration", "With --init_from: latest, best or a number. Default: latest.")
    values.text("errors_file", "On a failure, write each seed's error to this JSON file.")
    values.switch("freeze_torso", "Train only the output layers.")
    values.switch("debug", "Go through every phase in 400 steps, in a new directory.")
    values.switch("dry_run", "Print the settings, memory and disk, and write nothing.")
    values.code()
    return values


def _train(options: flags.FlagValues) -> None:
    if options.seed is not None and options.seeds is not None:
        raise SettingError("Give --seed or --seeds, not both.")
    seeds = None if options.seeds is None else cli.seeds(cli.unquote(options.seeds))
    runs = None
    try:
        runs = _forks(options, seeds) if options.fork_from else _runs(options, seeds)
        if options.dry_run:
            print(runs.preview())
        else:
            runs.run_experiment()
    except Exception as error:
        if options.errors_file:
            by_seed = runs.failures if isinstance(runs, Pack) else {}
            failures.write(cli.path(options.errors_file), by_seed, error)
        raise


def _forks(options: flags.FlagValues, seeds: list[int] | None) -> Runner | Pack:
    """The forks to train. If --fork_from names a pack, each seed is forked from its own run."""
    if given := [name for name in _NOT_WITH_FORKS if options[name].present]:
        raise SettingError(f"A fork has its parent's settings, so it takes no --{given[0]}.")
    if not options.base_dir:
        raise SettingError("Name the fork's own directory with --base_dir.")
    (files, bindings), origin = cli.gin_inputs(options), cli.path(options.fork_from)

    def create(base_dir: Path, seed: int | None) -> Runner:
        own = origin if seed is None else origin / seed_folder(seed)
        parent = own if own.is_dir() else origin
        return create_fork(
            parent,
            options.fork_iteration,
            base_dir,
            bindings,
            gin_files=files,
            seed=seed,
            trust_code=options.trust_code,
        )

    base_dir = cli.path(options.base_dir)
    return Pack(base_dir, seeds, create) if seeds else create(base_dir, options.seed)


def _runs(options: flags.FlagValues, seeds: list[int] | None) -> Runner | Pack:
    if options.fork_iteration is not None:
        raise SettingError("--fork_iteration needs --fork_from, to say of which run.")
    files, bindings = cli.gin_inputs(options)
    if not files and not bindings:
        raise SettingError("Name a gin file, as in --gin_files=configs/rainbow.gin. See --help.")
    load_gin_configs(files, bindings, trust_code=options.trust_code)
    if options.debug:  # The user's own bindings still have the last word.
        load_gin_configs(
            files, flag_bindings.debug_bindings() + bindings, trust_code=options.trust_code
        )
    if options.game is not None:
        flag_bindings.bind_game(cli.unquote(options.game))
    if options.seed is not None:
        flag_bindings.bind_seed(options.seed)
    for name in ("replay_dir", "init_from"):
        if (given := options[name].value) is not None:
            bind(f"Runner.{name}", str(cli.path(given).resolve()))
    for name in ("init_iteration", "freeze_torso"):
        if options[name].present:
            bind(f"Runner.{name}", options[name].value)

    base_dir = cli.path(options.base_dir) if options.base_dir else _default_dir(files, options)
    runs = Pack(base_dir, seeds) if seeds else create_runner(base_dir)
    if options.debug and not (options.base_dir or options.dry_run):
        console.say(
            f"Each debug run gets a new directory. To resume this one, add --base_dir={base_dir}"
        )
    return runs


def _default_dir(files: list[Path], options: flags.FlagValues) -> Path:
    is_runs_own = [file.name for file in files] == ["config.gin"] and not options.debug
    if is_runs_own and files[0].with_name("run.json").exists():
        return files[0].parent  # A run's own config resumes that run.
    seed = "seeds" if options.seeds else seed_folder(flag_bindings.runner_setting("seed"))
    parts = [cli.config_name(files), flag_bindings.bound_game(), *[seed] * (not options.seeds)]
    if options.debug:
        parts = ["debug", *parts[:2], f"{seed}_{datetime.datetime.now():%Y%m%d_%H%M%S}"]
    return Path("runs", *map(cli.file_name, parts))


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _train, arguments)


if __name__ == "__main__":
    sys.exit(main())
