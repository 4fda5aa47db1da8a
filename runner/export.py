"""Writes a run's replay as Dopamine shards, the format of batch_rl's and d3rlpy's Atari data.

Example:
  python -m runner.export --replay_dir=runs/dqn/Pong/seed_0 --out=data/Pong/1/replay_logs
"""

import sys
from collections.abc import Sequence

from absl import flags

from replay.disk import segments, storage
from replay.dopamine import export, shards
from replay.errors import MissingFileError, SettingError
from runner import cli
from runner.output import console
from runner.runs import divergence, replay_folder
from runner.runs.writing import explaining_write_errors


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("replay_dir", "The run. With Runner.keep_replay it has every step that it played.")
    values.text("out", "A folder that holds no shards yet.")
    values.count("shard_rows", "The most rows in one shard.", default=1_000_000)
    return values


def _export(options: flags.FlagValues) -> None:
    if not options.replay_dir or not options.out:
        raise SettingError("Give both --replay_dir and --out. See --help.")
    source, out = cli.path(options.replay_dir), cli.path(options.out)
    found = (storage.numbered_files(f, segments.FILE_NAME) for f in (source, source / "replay"))
    if not (paths := next(filter(None, found), None)):
        raise MissingFileError(f"{source} holds no replay of a Levodopa run.")
    if shards.list_shards(out):
        raise SettingError(f"{out} already holds shards. Choose another --out.")
    replay_folder.warn_if_partial(paths[min(paths)])
    if gaps := [str(number) for number in range(min(paths), max(paths)) if number not in paths]:
        folder = paths[min(paths)].parent
        console.warn(f"{folder} lacks segment {', '.join(gaps)}, whose steps are not exported.")
    divergence.warn_of_replay(paths[min(paths)].parent)
    with explaining_write_errors(out):
        written = export.write_shards(list(paths.values()), out, options.shard_rows)
        for suffix, rows in enumerate(written):
            console.say(f"Shard {suffix}: {rows:,} rows, in {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _export, arguments)


if __name__ == "__main__":
    sys.exit(main())
