"""Finds the runs in some folders, and names those that are missing or unreadable."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from replay.errors import MissingFileError, UserError
from runner.compat import logs as dopamine_logs
from runner.envs.game_names import find_game
from runner.reporting.reading import dopamine_run, our_run
from runner.reporting.runs import NOT_STARTED, OTHER, Run
from runner.runs.run_directory import RunDirectory
from runner.sweeps import manifest


def find(paths: Sequence[Path], notes: list[str]) -> list[Run]:
    """Every run in these folders. What is missing, unfinished or unreadable goes in `notes`."""
    tops = [path.parent if _is_part_of_run(path) else path for path in paths]
    folders = {os.path.realpath(f): f for top in reversed(tops) for f in _candidates(top)}
    # Dopamine's runs are named by their paths, from the last folder that all the given ones share.
    origin = Path(os.path.commonpath([top.resolve() for top in tops or [Path()]])).parent
    runs, lost = [], []
    for folder in sorted(folders.values()):
        try:
            os.scandir(folder).close()  # So that the error names the folder, and no file in it.
            if (folder / manifest.FILE_NAME).exists():
                for planned in (folder / name for name in manifest.read(folder)):
                    if os.path.realpath(planned) not in folders:
                        notes.append(
                            our_run.failure(planned) or f"Missing: {planned} {NOT_STARTED}"
                        )
                        lost.append(planned)
            elif not RunDirectory(folder).run_json.exists() and dopamine_logs.find(folder):
                runs.append(dopamine_run.read(folder, origin, notes))
            else:
                runs.append(our_run.read(folder, notes))
        except UserError as error:
            notes.append(f"Left out: {error.message}")
            lost.append(folder)
        except OSError as error:
            notes.append(f"Left out: {error.filename or folder} cannot be read: {error.strerror}.")
            lost.append(folder)
    return runs + list(_placeholders(lost, runs))


def _placeholders(lost: list[Path], runs: list[Run]) -> Iterator[Run]:
    """An empty run for each lost `<setting>/<game>[/<seed>]`, like the others of that setting."""
    by_setting = {Path(run.source).parent.parent: run for run in runs}
    # A folder called Breakout may hold MinAtar's game, or another mode.
    others = {Path(run.source).parent.name: run.game for run in runs if run.benchmark == OTHER}
    for folder in lost:
        for level in (folder, folder.parent):
            if sibling := by_setting.get(level.parent):
                game = (others.get if sibling.benchmark == OTHER else find_game)(level.name)
                if game:
                    yield dataclasses.replace(sibling, source=str(folder), game=game, series={})


def _is_part_of_run(path: Path) -> bool:
    try:
        logs = dopamine_logs.find(path) if path.name == "logs" else []
        return any(log.parent == path for log in logs) or RunDirectory.around(path).root != path
    except OSError:
        return False


def _candidates(top: Path) -> list[Path]:
    """The runs and sweeps in `top`, and the folders that cannot be read to tell."""
    if not os.path.isdir(top):  # noqa: PTH112, as pathlib's raises if it has no permission.
        raise MissingFileError(f"There is no directory {top}.")
    found: list[Path] = []
    seen = set()
    walk = os.walk(top, onerror=lambda error: found.append(Path(error.filename)), followlinks=True)
    for name, children, files in walk:
        folder = Path(name)
        try:
            is_run = "run.json" in files or bool(dopamine_logs.find(folder))
        except OSError:
            is_run = True
        if is_run or manifest.FILE_NAME in files or "metrics.jsonl" in files:
            found.append(folder)
        if is_run or folder.resolve() in seen:
            children.clear()
        else:  # A link to a disk that is not mounted is listed as a file.
            found += [folder / file for file in files if not os.path.exists(folder / file)]  # noqa: PTH110
        seen.add(folder.resolve())
    if not found:
        raise MissingFileError(f"{top} holds no run: no run.json, and no logs of Dopamine's.")
    return found
