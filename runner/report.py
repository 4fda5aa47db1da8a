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
from runner.reporting.runs import NOT_STARTED
from runner.runs.writing import explaining_write_errors

_NOT_STARTED_SHOWN = 10


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("out", "A folder for report.html and its files, or the page's name.", "report")
    values.texts("baselines", "Dopamine's published <game>.json, a CSV like it, or a folder.")
    values.count("frames", "Compare after so many. Default: as far as the longest runs have come.")
    return values


def _report(options: flags.FlagValues, *paths: Path) -> None:
    if not paths and not options.baselines:
        raise SettingError("Name the folders that hold the runs. See --help.")
    report = load_report(paths, map(cli.path, options.baselines), frames=options.frames)
    hidden = {*[note for note in report.notes if note.endswith(NOT_STARTED)][_NOT_STARTED_SHOWN:]}
    for note in report.notes:
        if note not in hidden:
            console.warn(note)
    if hidden:
        console.warn(f"The page names {len(hidden):,} more runs that have not started.")
    out = cli.path(options.out)
    target = out if out.suffix.lower() == ".html" else out / "report.html"
    with explaining_write_errors(target.parent):
        stale = page.write(report, target)
    if stale:
        console.warn(f"These figures are from an earlier report: {', '.join(stale)}.")
    print(f"The report is {target}")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _report, arguments, takes_paths=True)


if __name__ == "__main__":
    sys.exit(main())
