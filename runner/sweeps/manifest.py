"""sweep.json: the runs that a sweep's folder is meant to hold."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from replay.disk import storage

FILE_NAME = "sweep.json"


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    folder: str  # Within the sweep's.
    flags: list[str]  # For `runner.train`, all but --base_dir. The last is --seed.
    num_iterations: int
    successful_score: float | None
    slurm_job: str | None = None


def read(root: Path) -> dict[str, PlannedRun]:
    """The planned runs by folder. Empty if `root` holds no sweep."""
    if not (path := root / FILE_NAME).is_file():
        return {}
    with storage.loaded_json(path, "Delete it, and run the sweep's command again.") as saved:
        runs = [PlannedRun(**run) for run in saved["runs"]]
        for run in runs:
            if Path(run.folder).is_absolute() or ".." in Path(run.folder).parts:
                raise ValueError(f"{run.folder} is outside the sweep")
            range(run.num_iterations), float(run.successful_score or 0)  # Checks their types.
    return {run.folder: run for run in runs}


def packs_seeds(root: Path) -> bool:
    """False for a sweep that was begun before there were packs. It goes on a run to a job."""
    if not (path := root / FILE_NAME).is_file():
        return True
    with storage.loaded_json(path) as saved:
        return bool(saved.get("packs_seeds"))


def add(root: Path, runs: Iterable[PlannedRun]) -> None:
    """Adds runs to those of earlier commands, so a sweep can grow by seeds, games or settings."""
    whole = read(root) | {run.folder: run for run in runs}
    listed = list(map(dataclasses.asdict, whole.values()))
    storage.save_json(root / FILE_NAME, {"runs": listed, "packs_seeds": packs_seeds(root)})
