"""The transitions that go through every checkpoint, and their file, states.npz."""

import dataclasses
import functools
import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from agents.agent import BaseAgent
from replay.core import frames
from replay.core.frames import CompressedFrames
from replay.disk import storage
from replay.errors import DamagedFileError, MissingFileError, UserError

RANDOM = "random"
MAX_BYTES = 16_000_000_000  # About 280,000 Atari transitions.
ARRAYS = ("state", "action", "reward", "next_state", "terminal")

_COMPRESSED = ("state", "next_state")  # Raw, 32,768 Atari transitions would take 1.8 GB.
_BAD_ZIP = (EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)
_BAD_FILE = (*_BAD_ZIP, ValueError, KeyError, TypeError, MemoryError, SyntaxError, TokenError)
_CHUNK_STATES = 256


@dataclasses.dataclass(frozen=True)
class States:
    state: CompressedFrames  # [n, *frame_shape, stack_size]. A slice of it is an array.
    action: np.ndarray  # [n]
    reward: np.ndarray  # [n]
    next_state: CompressedFrames  # Zeros where the transition is terminal.
    terminal: np.ndarray  # [n]
    task: str  # Such as "Pong" or "Freeway:mode=3". Empty if unknown, and RANDOM for noise.
    horizon: int = 1  # The steps from a state to its next state. Dopamine 4.1 stores n steps.

    def __len__(self) -> int:
        return len(self.state)

    @property
    def label(self) -> str:
        """Such as "8,192 states of Pong"."""
        if self.task == RANDOM:
            return f"{len(self):,} random states"
        return f"{len(self):,} states" + (f" of {self.task}" if self.task else "")

    def first(self, count: int) -> "States":
        if count >= len(self):
            return self
        parts = (
            {name: getattr(self, name)[rows] for name in ARRAYS}
            for rows in chunks(np.arange(count))
        )
        return from_chunks(parts, self.task, self.horizon)

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(b"" if self.horizon == 1 else b"horizon %d" % self.horizon)
        for name in ARRAYS:
            for chunk in chunks(getattr(self, name)):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()

    def digest(self) -> str:
        """The SHA-256 of the arrays."""
        return self._digest

    def save(self, path: Path) -> None:
        """Writes an .npz a chunk at a time, so that the states are never unpacked whole."""
        scalars = {"game": self.task, "horizon": self.horizon, "digest": self.digest()}
        with (
            storage.atomic_write(path) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for name in ARRAYS:
                array = getattr(self, name)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    storage.write_npy(member, array.shape, array.dtype, chunks(array))
            for name, value in scalars.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, np.asarray(value))

    def are_in(self, path: Path) -> bool:
        """Whether `path` is an undamaged file of these states."""
        try:
            with np.load(path) as file:
                return file.zip.testzip() is None and str(file["digest"]) == self.digest()
        except _BAD_FILE:
            return False


def chunks(array: Any) -> Iterator[np.ndarray]:
    """An array [n, ...], raw or compressed, as raw pieces of a few hundred rows."""
    return (array[start : start + _CHUNK_STATES] for start in range(0, len(array), _CHUNK_STATES))


def from_chunks(parts: Iterable[Mapping[str, np.ndarray]], task: str, horizon: int = 1) -> States:
    """Joins pieces, each of which has all of `ARRAYS`, and compresses their states."""
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in ARRAYS}
    for part in parts:
        for name in ARRAYS:
            pieces[name].append(frames.compress(part[name]) if name in _COMPRESSED else part[name])
    columns: dict[str, Any] = {name: np.concatenate(pieces[name]) for name in ARRAYS}
    for name in _COMPRESSED:
        columns[name] = CompressedFrames(columns[name], part[name].shape[1:], part[name].dtype)
    return States(**columns, task=task, horizon=horizon)


def _compressed(array: np.ndarray) -> CompressedFrames:
    if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
        raise ValueError("States must be an array of numbers.")
    return CompressedFrames(frames.compress(array), array.shape[1:], array.dtype)


def load(path: Path) -> States:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}. --states takes an analysis's states.npz.")
    try:
        with np.load(path) as file:
            if sum(member.file_size for member in file.zip.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_BYTES:,} bytes, the limit.")
            columns: dict[str, Any] = {
                name: _compressed(file[name]) if name in _COMPRESSED else file[name]
                for name in ARRAYS
            }
            states = States(
                **columns, task=str(file.get("game", "")), horizon=int(file.get("horizon", 1))
            )
        lengths = set(map(len, columns.values()))
        if len(lengths) > 1 or states.next_state.shape != states.state.shape:
            raise ValueError("The arrays do not match.")
    except _BAD_FILE:
        raise DamagedFileError(f"{path} is damaged, or is not a states.npz.") from None
    return states


def random_states(agent: BaseAgent, count: int, seed: int) -> States:
    """Noise of the agent's state shape. Noise does not compress, so next states share its rows."""
    rng, shape = np.random.default_rng(seed), (count, *agent.state_shape)
    if np.dtype(agent.observation_dtype) == np.uint8:
        state = _compressed(rng.integers(256, size=shape, dtype=np.uint8))
    else:
        state = _compressed(rng.standard_normal(shape, np.float32))
    next_state = CompressedFrames(np.roll(state.references, -1), state.shape[1:], state.dtype)
    actions = rng.integers(agent.num_actions, size=count, dtype=np.int32)
    return States(
        state, actions, np.zeros(count, np.float32), next_state, np.zeros(count, np.uint8), RANDOM
    )
