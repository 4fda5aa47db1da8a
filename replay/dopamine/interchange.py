"""Dopamine's replay files: one gzip per array or attribute, named `<name>_ckpt.<suffix>.gz`."""

import contextlib
import math
import pickle
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from isal import igzip, isal_zlib

from replay.core.frames import BLOCK_FRAMES, CompressedFrames
from replay.disk import storage
from replay.dopamine import safe_pickle
from replay.errors import DamagedFileError, MissingFileError, UserError

CHECKPOINT_DURATION = 4

# Files that only some buffers have.
EPISODE_ENDS = "episode_end_indices"  # A set of slots. Those not terminal are timeouts.
STREAM_COUNTS = "$streams$_add_count"
FORGOTTEN = "$streams$_forgotten"  # How many of each stream's first rows no longer count.
PRIORITIES = "$priorities$"  # A priority for each slot, then the largest ever seen.
_OPTIONAL = (EPISODE_ENDS, STREAM_COUNTS, FORGOTTEN, PRIORITIES)

MAX_COLUMN_BYTES = 100_000_000_000  # A million Atari frames are 7 GB.
_CHUNK_BYTES = 1 << 20  # Small enough to stay in the processor's cache.
QUICK_BYTES = 1 << 25  # Unpacking this much to reach the checksum takes hundredths of a second.
_DEFLATE_MAX_RATIO = 1032
_BAD_GZIP: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error)
_BAD_CONTENTS = (ValueError, TypeError, AttributeError, SyntaxError, tokenize.TokenError)


def column_file(column: str) -> str:
    return f"$store$_{column}"


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Shard:
    """The files of one save of a Dopamine buffer, which share a suffix."""

    def __init__(self, directory: Path, suffix: int | str, *, trusted: bool = False) -> None:
        self.directory = directory
        self.suffix = suffix
        self._trusted = trusted
        self.unverified: set[Path] = set()  # The files that `chunks` left before their checksum.

    def path(self, name: str) -> Path:
        return self.directory / f"{name}_ckpt.{self.suffix}.gz"

    def require(self, names: Iterable[str]) -> None:
        if missing := [self.path(name).name for name in names if not self.path(name).is_file()]:
            raise MissingFileError(f"{self.directory} lacks {', '.join(missing)}.")

    def read(self, name: str) -> Any:
        """Reads the whole array or the pickled value in one file."""
        with self._open(name) as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
                file.seek(0)
                return (
                    pickle.load(file) if self._trusted else safe_pickle.load(file, self.path(name))
                )
        header = self.header(name)
        array = np.empty(header.shape, header.dtype)
        rows, start = np.atleast_1d(array), 0
        for chunk in self.chunks(name, len(rows)):
            rows[start : start + len(chunk)] = chunk
            start += len(chunk)
        return array

    def header(self, name: str) -> ArrayHeader:
        with self._open(name) as file:
            return self._read_header(name, file)

    def chunks(self, name: str, num_rows: int) -> Iterator[np.ndarray]:
        """Yields an array's first `num_rows` rows in pieces.

        It goes on to the file's checksum if that is near, and else adds the file to `unverified`.
        """
        with self._open(name) as file:
            shape, dtype = self._read_header(name, file)
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            step = BLOCK_FRAMES * math.ceil(_CHUNK_BYTES / BLOCK_FRAMES / max(row_bytes, 1))
            for start in range(0, num_rows, step):
                count = min(step, num_rows - start)
                data = file.read(count * row_bytes)
                if len(data) < count * row_bytes:
                    raise EOFError("it ends before its array does")
                yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
            if (math.prod(shape[:1]) - num_rows) * row_bytes <= QUICK_BYTES:
                _read_to_end(file)
            else:
                self.unverified.add(self.path(name))

    def stream_counts(self) -> np.ndarray:
        """How many rows were ever added to each stream. Dopamine has one."""
        name = STREAM_COUNTS if self.path(STREAM_COUNTS).exists() else "add_count"
        with _interpreting(self.path(name)):
            counts = np.array(self.read(name), np.int64).reshape(-1)
            if counts.min() < 0:
                raise ValueError("a count is negative")
        return counts

    def forgotten(self, counts: np.ndarray) -> np.ndarray:
        """How many rows each stream has forgotten, of its `counts` [N]."""
        if not self.path(FORGOTTEN).exists():
            return np.zeros_like(counts)
        with _interpreting(self.path(FORGOTTEN)):
            return np.array(self.read(FORGOTTEN), np.int64).reshape(counts.shape)

    def episode_ends(self) -> np.ndarray:
        if not self.path(EPISODE_ENDS).exists():
            return np.zeros(0, np.int64)
        with _interpreting(self.path(EPISODE_ENDS)):
            return np.fromiter(self.read(EPISODE_ENDS), np.int64)

    def priorities(self) -> tuple[np.ndarray, float] | None:
        """The priority of each slot and the largest seen, from our file or Dopamine's."""
        if self.path(PRIORITIES).exists():
            saved = self.read(PRIORITIES)
            return saved[:-1], float(saved[-1])
        if self.path("sum_tree").exists():
            with _interpreting(self.path("sum_tree")):
                tree = self.read("sum_tree")
                return tree.nodes[-1], float(tree.max_recorded_priority)
        return None

    def _read_header(self, name: str, file: IO[bytes]) -> ArrayHeader:
        npy = np.lib.format
        major, _ = npy.read_magic(file)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, column_major, dtype = read(file)
        if dtype.hasobject or column_major or min(shape, default=0) < 0:
            raise ValueError("it is not a row-major array of numbers")
        claimed, size = math.prod(shape) * dtype.itemsize, self.path(name).stat().st_size
        if claimed > size * _DEFLATE_MAX_RATIO:
            raise ValueError(
                f"its header claims {claimed:,} bytes, too many for a gzip of {size:,}"
            )
        is_column = name.startswith(column_file(""))
        if claimed > (limit := MAX_COLUMN_BYTES if is_column else safe_pickle.MAX_BYTES):
            raise ValueError(f"it would unpack to {claimed:,} bytes, and the limit is {limit:,}")
        return ArrayHeader(shape, dtype)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        self.require([name])
        with _interpreting(self.path(name)), igzip.open(self.path(name)) as file:
            yield file


def verify_gzip(path: Path) -> None:
    """Unpacks a whole file, and raises if it does not match its checksum."""
    with storage.explaining_read_errors(path), _interpreting(path), igzip.open(path) as file:
        _read_to_end(file)


def _read_to_end(file: IO[bytes]) -> None:
    """gzip verifies its checksum on reaching the end."""
    while file.read(_CHUNK_BYTES):
        pass


@contextlib.contextmanager
def _interpreting(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _BAD_GZIP + _BAD_CONTENTS as error:
        raise DamagedFileError(f"{path} is cut off or damaged: {error}.") from None


def write(directory: Path, iteration: int, files: dict[str, Any]) -> None:
    """Writes every file, and only then removes those of an old iteration."""
    write_shard(Shard(directory, iteration), files)
    for name in {*files, *_OPTIONAL}:
        Shard(directory, iteration - CHECKPOINT_DURATION).path(name).unlink(missing_ok=True)


def write_shard(shard: Shard, files: dict[str, Any]) -> None:
    """Writes a shard's files, leaving out any optional one whose value is None."""
    absent = {name for name in _OPTIONAL if files.get(name) is None}
    with contextlib.ExitStack() as renames:  # No file takes its name before all are written.
        for name in files.keys() - absent:
            raw = renames.enter_context(storage.atomic_write(shard.path(name)))
            with igzip.IGzipFile(filename="", mode="wb", fileobj=raw, mtime=0) as file:
                _write_value(file, files[name])
    for name in absent:
        shard.path(name).unlink(missing_ok=True)


def _write_value(file: igzip.IGzipFile, value: Any) -> None:
    if isinstance(value, CompressedFrames):
        pieces = (value[start : start + 1024] for start in range(0, len(value), 1024))
        storage.write_npy(file, value.shape, value.dtype, pieces)
    elif isinstance(value, np.ndarray):
        np.save(file, np.asarray(value, order="C"), allow_pickle=False)
    else:
        pickle.dump(value, file)
