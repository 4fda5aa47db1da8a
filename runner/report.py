"""Reports on runs, sweeps and Dopamine's log folders, finished or not: curves and aggregate scores.

Example:
  python -m runner.report runs/dqn runs/rainbow --out=report
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from replay.errors import SettingError
from runner import cli
from runner.output import console
from runner.reporting import load_report, page
from runner.runs.writing import explaining_write_errors

_NOTES_SHOWN = 10


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("out", "A folder for report.html and its files, or the page's name.", "report")
    values.texts("baselines", "Dopamine's published <game>.json, or a folder of them.")
    values.count("frames", "Compare after so many. Default: as far as every group has come.")
    return values


def _report(options: flags.FlagValues, *paths: Path) -> None:
    if not paths and not options.baselines:
        raise SettingError("Name the folders that hold the runs. See --help.")
    report = load_report(paths, map(cli.path, options.baselines), frames=options.frames)
    for note in report.notes[:_NOTES_SHOWN]:
        console.warn(note)
    if len(report.notes) > _NOTES_SHOWN:
        console.warn(f"The page has {len(report.notes) - _NOTES_SHOWN:,} more notes.")
    out = cli.path(options.out)
    target = out if out.suffix.lower() == ".html" else out / "report.html"
    with explaining_write_errors(target.parent):
        page.write(report, target)
    print(f"The report is {target}")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _report, arguments, takes_paths=True)


if __name__ == "__main__":
    sys.exit(main())
