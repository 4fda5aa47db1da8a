"""Frames compressed in blocks of neighbours, which share nearly all their pixels.

A row holds a reference to its block. Rows can therefore be sliced, joined and written to
disk without decoding them, and a block is freed when its last row is overwritten.
"""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt
import zstandard

# On MsPacman 16 frames take 30% less room than 8, and a batch decodes as fast.
BLOCK_FRAMES = 16
_LEAST_BLOCK_BYTES = 4096  # In bulk, small frames go in longer blocks, as each costs a call.

# `block` is zstd bytes, a [1, ...] array that awaits compression, or 0 for a blank frame.
FRAME_REFERENCE = np.dtype([("block", object), ("offset", np.uint8)])


def compress(frames: np.ndarray) -> np.ndarray:
    """Turns frames [n, ...] into references [n]."""
    return compress_each(frames[None])[0]


def compress_each(streams: np.ndarray) -> np.ndarray:
    """Turns frames [N, n, ...] into references [N, n]. No block spans two streams."""
    compressor = zstandard.ZstdCompressor(level=1)
    count, length = streams.shape[:2]
    blocks = np.empty((count, -(-length // BLOCK_FRAMES)), object)
    for stream, block in np.ndindex(blocks.shape):
        frames = streams[stream, block * BLOCK_FRAMES : (block + 1) * BLOCK_FRAMES]
        blocks[stream, block] = _block(frames, compressor)
    references = np.zeros((count, length), FRAME_REFERENCE)
    numbers, references["offset"] = np.divmod(np.arange(length), BLOCK_FRAMES)
    references["block"] = blocks[:, numbers]
    return references


def _block(frames: np.ndarray, compressor: zstandard.ZstdCompressor) -> bytes:
    # The result keeps the allocation made for the worst case; a copy is as small as it looks.
    return bytes(memoryview(compressor.compress(frames.tobytes())))


class CompressedFrames:
    """Stands in for an array [rows, *frame_shape] that is written a row at a time."""

    def __init__(
        self,
        references: np.ndarray,
        frame_shape: tuple[int, ...],
        dtype: npt.DTypeLike,
        num_streams: int = 1,
    ) -> None:
        self.references = references
        self.shape = (len(references), *frame_shape)
        self.dtype = np.dtype(dtype)
        self._stream_rows = len(references) // num_streams
        self._open_rows: dict[int, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, rows: Any, frames: npt.ArrayLike) -> None:
        if np.ndim(rows) == 2 and len(rows) >= BLOCK_FRAMES:  # Steps [T, N] of all streams.
            by_stream = np.asarray(frames, self.dtype).swapaxes(0, 1)
            for stream in list(self._open_rows):
                self.seal(stream)
            self.references[rows.T] = compress_each(by_stream)
            return
        blocks = np.empty((*np.shape(rows), *self.shape[1:]), self.dtype)
        blocks[...] = frames
        blocks = blocks.reshape(-1, *self.shape[1:])
        for index, row in enumerate(np.ravel(rows).tolist()):
            self.references[row] = (blocks[index : index + 1], 0)
            stream = row // self._stream_rows
            self._open_rows[stream].append(row)
            if len(self._open_rows[stream]) == BLOCK_FRAMES:
                self.seal(stream)

    def write_runs(self, rows: np.ndarray, frames: np.ndarray, lengths: np.ndarray) -> None:
        """Writes frames [n, ...] to `rows` [n], of which each stream in turn has `lengths` [N]."""
        for stream in list(self._open_rows):
            self.seal(stream)
        frames, compressor = (
            np.ascontiguousarray(frames, self.dtype),
            zstandard.ZstdCompressor(level=1),
        )
        block_frames = np.clip(_LEAST_BLOCK_BYTES // frames[:1].nbytes, BLOCK_FRAMES, 256)
        places = np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        offsets = places % block_frames
        edges = itertools.pairwise([*np.flatnonzero(offsets == 0).tolist(), len(rows)])
        blocks = np.array([_block(frames[a:b], compressor) for a, b in edges], object)
        self.references["block"][rows] = blocks[np.cumsum(offsets == 0) - 1]
        self.references["offset"][rows] = offsets

    def __getitem__(self, rows: Any) -> np.ndarray:
        references = np.asarray(self.references[rows])
        frames = np.empty((references.size, *self.shape[1:]), self.dtype)
        decompressor = zstandard.ZstdDecompressor()
        flat = references.reshape(-1)
        # Two stacks that overlap go back and forth between two blocks.
        latest: Any = (None, None)
        before = latest
        for index, (block, offset) in enumerate(
            zip(flat["block"], flat["offset"].tolist(), strict=True)
        ):
            if block is not latest[0]:
                if block is not before[0]:
                    before = block, self._decode(block, decompressor)
                latest, before = before, latest
            frames[index] = latest[1][offset]
        return frames.reshape(references.shape + self.shape[1:])

    def seal(self, stream: int) -> None:
        """Compresses the stream's newest rows, however few they are."""
        if rows := self._open_rows.pop(stream, None):
            self.references[rows] = compress(np.concatenate(self.references["block"][rows]))

    def _decode(self, block: Any, decompressor: zstandard.ZstdDecompressor) -> np.ndarray:
        if isinstance(block, bytes):
            raw = decompressor.decompress(block)
            return np.frombuffer(raw, self.dtype).reshape(-1, *self.shape[1:])
        if isinstance(block, np.ndarray):
            return block
        return np.zeros((1, *self.shape[1:]), self.dtype)


def pack(references: np.ndarray) -> dict[str, np.ndarray]:
    """Lays out sealed references [n], none of them blank, as plain arrays for a file."""
    numbers: dict[bytes, int] = {}
    blocks, is_first = references["block"], np.ones(len(references), bool)
    is_first[1:] = blocks[1:] != blocks[:-1]
    firsts = np.array([numbers.setdefault(block, len(numbers)) for block in blocks[is_first]], "i4")
    return {
        "bytes": np.frombuffer(b"".join(numbers), np.uint8),
        "block_ends": np.cumsum([len(block) for block in numbers], dtype=np.int64),
        "block_of_row": firsts[np.cumsum(is_first) - 1],
        "offset_of_row": references["offset"],
    }


def unpack(packed: dict[str, np.ndarray]) -> np.ndarray:
    """The inverse of `pack`."""
    pieces = np.split(packed["bytes"], packed["block_ends"])
    blocks = np.array([piece.tobytes() for piece in pieces], object)
    references = np.zeros(len(packed["block_of_row"]), FRAME_REFERENCE)
    references["block"] = blocks[packed["block_of_row"]]
    references["offset"] = packed["offset_of_row"]
    return references
