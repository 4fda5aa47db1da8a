"""Trains an agent. The same command again resumes it.

Example:
  python -m runner.train --gin_files=configs/rainbow.gin --game=Pong
"""

import datetime
import sys
from collections.abc import Sequence
from pathlib import Path

import gin
from absl import flags

from replay.errors import SettingError
from runner import cli
from runner.config import flag_bindings
from runner.output import console
from runner.run_experiment import create_runner, load_gin_configs


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.gin()
    values.text("base_dir", "The run's directory. Default: runs/<config>/<game>/seed_<n>.")
    values.text("game", "An Atari game, or with a CartPole preset any Gymnasium id.")
    values.count("seed", "Decides all that is random in the run. Default: 0.", least=0)
    values.text("replay_dir", "Train offline on a run's kept replay, or on Dopamine shards.")
    values.text("init_from", "Start from the weights of this run, ours or Dopamine's.")
    values.text("init_iteration", "With --init_from: latest, best or a number. Default: latest.")
    values.switch("freeze_torso", "Train only the output layers.")
    values.switch("debug", "Go through every phase in seconds, in a new directory.")
    values.switch("dry_run", "Print the settings, memory and disk, and write nothing.")
    return values


def _train(options: flags.FlagValues) -> None:
    files, bindings = cli.gin_inputs(options)
    if not files and not bindings:
        raise SettingError("Name a gin file, as in --gin_files=configs/rainbow.gin. See --help.")
    load_gin_configs(files, bindings)
    if options.debug:  # The user's own bindings still have the last word.
        load_gin_configs(files, flag_bindings.debug_bindings() + bindings)
    if options.game is not None:
        flag_bindings.bind_game(cli.unquote(options.game))
    if options.seed is not None:
        flag_bindings.bind_seed(options.seed)
    for name in ("replay_dir", "init_from"):
        if (given := options[name].value) is not None:
            gin.bind_parameter(f"Runner.{name}", str(cli.path(given).resolve()))
    for name in ("init_iteration", "freeze_torso"):
        if options[name].present:
            gin.bind_parameter(f"Runner.{name}", options[name].value)

    base_dir = (
        cli.path(options.base_dir) if options.base_dir else _default_dir(files, options.debug)
    )
    runner = create_runner(base_dir)
    if options.dry_run:
        print(runner.preview())
        return
    if options.debug and not options.base_dir:
        console.say(
            f"Each debug run gets a new directory. To resume this one, add --base_dir={base_dir}"
        )
    runner.run_experiment()


def _default_dir(files: list[Path], debug: bool) -> Path:
    is_runs_own = [file.name for file in files] == ["config.gin"] and not debug
    if is_runs_own and files[0].with_name("run.json").exists():
        return files[0].parent  # A run's own config resumes that run.
    seed = flag_bindings.runner_setting("seed")
    parts = [cli.config_name(files), flag_bindings.bound_game(), f"seed_{seed}"]
    if debug:
        parts = ["debug", *parts[:2], f"{parts[2]}_{datetime.datetime.now():%Y%m%d_%H%M%S}"]
    return Path("runs", *map(cli.file_name, parts))


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _train, arguments)


if __name__ == "__main__":
    sys.exit(main())
