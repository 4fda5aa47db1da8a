"""An analysis's folder: its output files, and a cache that a later call goes on from."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replay import storage
from replay.errors import DamagedFileError
from replay.storage import Tree
from runner import console
from runner.analysis.probe import Diagnosis
from runner.analysis.states import States

_CACHE_FILE = "after.{}.safetensors"  # So many iterations: 0 is before training.
_FILES = (
    "checkpoints.npy",
    "coherence.npy",
    "norms.npy",
    "features.npy",
    "diagnostics.csv",
    "diagnostics.png",
    "cache",
    "states.npz",
    "settings.json",
)


class Results:
    def __init__(self, run: Path, num_states: int, *, residual: bool) -> None:
        self.folder = run / "coherence" / f"batch_size_{num_states}"
        self.prefix = "residual_" if residual else ""

    def path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def settings(self) -> Tree:
        """Where the states came from ("source"), and all that the results depend on ("basis")."""
        path = self.path("settings.json")
        if not path.exists():
            return {}
        try:
            settings: Tree = json.loads(path.read_bytes())
            storage.require_known_format(path, settings["format_version"])
        except (ValueError, KeyError, TypeError):
            console.warn(f"{path} is damaged, so the analysis starts again.")
            return {}
        return settings

    def begin(self, states: States, source: Tree, basis: Tree, *, states_are_saved: bool) -> None:
        """Results on another basis cannot be added to, so they are moved aside. None is deleted."""
        earlier = self.settings()
        if earlier.get("basis") != basis:
            if earlier or self.path("coherence.npy").exists() or self.path("cache").exists():
                self._move_aside()
            states_are_saved = False
        if not states_are_saved:
            states.save(self.path("states.npz"))
        settings = {"format_version": storage.FORMAT_VERSION, "source": source, "basis": basis}
        storage.write_text(self.path("settings.json"), json.dumps(settings, indent=2) + "\n")

    def _move_aside(self) -> None:
        candidates = (self.path(f"earlier_{number}") for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        aside.mkdir()
        for path in map(self.path, _FILES):
            if path.exists():
                path.rename(aside / path.name)
        console.say(
            f"The results already there had other states or settings. They are now in {aside}"
        )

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
        return saved.pop("fingerprint"), Diagnosis(**saved)

    def cache(self, iteration: int, fingerprint: str, diagnosis: Diagnosis) -> None:
        storage.save_tree(
            self._cache_path(iteration), vars(diagnosis) | {"fingerprint": fingerprint}
        )

    def _cache_path(self, iteration: int) -> Path:
        return self.path("cache") / _CACHE_FILE.format(iteration + 1)

    def write_array(self, name: str, array: np.ndarray) -> None:
        with storage.atomic_write(self.path(name)) as file:
            np.save(file, array)

    def write_rows(
        self, name: str, shape: tuple[int, ...], dtype: type, rows: Iterable[np.ndarray | None]
    ) -> None:
        """Writes an array a row at a time, so that it is never in memory whole. None is NaN."""
        with storage.atomic_write(self.path(name)) as file:
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for row in rows:
                file.write(np.full(shape[1:], np.nan if row is None else row, dtype).data)
