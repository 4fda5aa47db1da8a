"""An analysis's folder: its output files, and a cache that a later call goes on from."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from replay.disk import folders, storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError
from runner.analysis.feature_analysis import Diagnosis
from runner.analysis.states import RANDOM, States
from runner.output import console

_CACHE_FILE = "after.{}.safetensors"  # So many iterations: 0 is before training.
_CAVEATS_KEY = "traps"  # As stored caches have it.
FOLDER_NAME = "batch_size_{}"
JOB_FILE = "job.json"
_OUTPUTS = (
    "checkpoints.npy",
    "coherence.npy",
    "norms.npy",
    "features.npy",
    "diagnostics.csv",
    "diagnostics.png",
    "diagnostics.pdf",
    "states.npz",
)
_FILES = (*_OUTPUTS, "cache", JOB_FILE, "settings.json")


class Results:
    def __init__(self, parent: Path, num_states: int, *, residual: bool) -> None:
        self.folder = parent / FOLDER_NAME.format(num_states)
        self.prefix = "residual_" if residual else ""

    def path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def is_whole(self) -> bool:
        return all(self.path(name).exists() for name in _OUTPUTS)

    def begin(
        self,
        states: States,
        source: Tree,
        basis: Tree,
        training_id: str,
        overrides: Sequence[str] = (),
    ) -> None:
        """Saves the states, their `source`, and the `basis`: all that the results depend on.

        Results on another basis, or of another run, are moved aside until they are asked for.
        `overrides` are the gin files and bindings that were given, for a report to name.
        """
        if not _has(self.path("settings.json"), "basis", basis, training_id):
            self._move_aside()
            for earlier in self.folder.glob(f"{self.prefix}earlier_*/{self.prefix}settings.json"):
                if _has(earlier, "basis", basis, training_id):
                    self._move(earlier.parent, self.folder)
                    break
        if not states.are_in(self.path("states.npz")):
            states.save(self.path("states.npz"))
        settings: Tree = {"source": source, "basis": basis, "training_id": training_id}
        settings |= {"random": states.game == RANDOM, "overrides": list(overrides)}
        if method := self.plasticity_method():
            settings["plasticity"] = method
        storage.save_json(self.path("settings.json"), settings)

    def plasticity_method(self) -> Tree | None:
        """How the plasticity in the table is measured, if it has any."""
        return self.settings().get("plasticity")

    def set_plasticity_method(self, method: Tree) -> None:
        storage.save_json(self.path("settings.json"), self.settings() | {"plasticity": method})

    def settings(self) -> Tree:
        if not (path := self.path("settings.json")).exists():
            return {}
        with storage.loaded_json(path) as settings:
            return settings

    def _move_aside(self) -> None:
        if not any(self.path(name).exists() for name in _FILES if name != "states.npz"):
            return
        candidates = (self.path(f"earlier_{number}") for number in itertools.count(1))
        aside = next(path for path in candidates if not any(path.glob("*")))
        self._move(self.folder, aside)
        console.say(
            f"Results of other settings, or of another run, were here. They are now in {aside}"
        )

    def _move(self, source: Path, target: Path) -> None:
        for name in (self.prefix + name for name in _FILES):
            if (source / name).exists():
                storage.move(source / name, target / name)
        if not any(source.iterdir()):
            with folders.opened(source.parent) as parent:
                parent.remove_folder(source.name)

    def cached_iterations(self) -> list[int]:
        return [count - 1 for count in storage.numbered_files(self.path("cache"), _CACHE_FILE)]

    def cached(self, iteration: int) -> tuple[str, Diagnosis] | None:
        """The fingerprint of the weights that were analysed, and what was found."""
        if not (path := self._cache_path(iteration)).exists():
            return None
        try:
            saved = storage.load_tree(path)
        except DamagedFileError as error:
            console.warn(f"{error.message} It is not used.")
            return None
        return saved.pop("fingerprint"), Diagnosis(caveats=saved.pop(_CAVEATS_KEY), **saved)

    def cache(self, iteration: int, fingerprint: str, diagnosis: Diagnosis) -> None:
        saved = vars(diagnosis) | {"fingerprint": fingerprint}
        saved[_CAVEATS_KEY] = saved.pop("caveats")
        storage.save_tree(self._cache_path(iteration), saved)

    def _cache_path(self, iteration: int) -> Path:
        return self.path("cache") / _CACHE_FILE.format(iteration + 1)

    def write_array(self, name: str, array: np.ndarray) -> None:
        with storage.atomic_write(self.path(name)) as file:
            np.save(file, array)

    def write_rows(
        self, name: str, shape: tuple[int, ...], dtype: type, rows: Iterable[np.ndarray | None]
    ) -> None:
        """Writes an array row by row. A row that is None becomes NaN."""
        pieces: Iterator[np.ndarray] = (
            np.full(shape[1:], np.nan if row is None else row, dtype) for row in rows
        )
        with storage.atomic_write(self.path(name)) as file:
            storage.write_npy(file, shape, dtype, pieces)


def saved_states_files(
    parent: Path, sizes: Container[int], source: Tree, training_id: str, *, residual: bool
) -> Iterator[Path]:
    """The states that earlier calls drew from `source`, this mode's before the other's."""
    present = storage.numbered_files(parent, FOLDER_NAME)
    for size in (size for size in reversed(present) if size in sizes):
        for mode in (residual, not residual):
            results = Results(parent, size, residual=mode)
            for folder in (results.folder, *sorted(results.folder.glob("*earlier_*"))):
                if _has(folder / f"{results.prefix}settings.json", "source", source, training_id):
                    yield folder / f"{results.prefix}states.npz"


def _has(path: Path, name: str, value: Tree, training_id: str) -> bool:
    """Whether a settings.json has that entry, and is of that run. Release 0.2.0 named no run."""
    if not path.exists():
        return False
    try:
        with storage.loaded_json(path) as settings:
            is_same_run = settings.get("training_id", training_id) == training_id
            return settings[name] == value and is_same_run
    except DamagedFileError:
        console.warn(f"{path} is damaged, so the results beside it are not used.")
        return False
