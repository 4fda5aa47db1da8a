"""Loading full-size Dopamine shards (1M rows, 7 GB unpacked), beside unpacking them whole.

A shard is 10,000 real MsPacman steps, gzipped at Dopamine's level and repeated 100 times. Gzip
looks back only 32 KB, so the repeats make it neither smaller nor quicker to read.
"""

import concurrent.futures
import gzip
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import Row, in_new_process, random_play, seconds, show, spread
from replay.fixed_replay_buffer import FixedReplayBuffer

COLUMNS = ("observation", "action", "reward", "terminal")


def write_shards(folder: Path, count: int) -> None:
    for name, column in zip(COLUMNS, random_play("MsPacman", 10_000), strict=True):
        header = io.BytesIO()
        layout = {
            "descr": column.dtype.str,
            "fortran_order": False,
            "shape": (10**6, *column.shape[1:]),
        }
        np.lib.format.write_array_header_1_0(header, layout)
        data = gzip.compress(header.getvalue()) + gzip.compress(column.tobytes(), 9) * 100
        (folder / f"$store$_{name}_ckpt.0.gz").write_bytes(data)
    with gzip.open(folder / "add_count_ckpt.0.gz", "wb") as file:
        np.save(file, np.array(10**6))
    for path in list(folder.iterdir()):
        for suffix in range(1, count):
            path.with_name(path.name.replace(".0.", f".{suffix}.")).hardlink_to(path)


def load(folder: Path, count: int) -> None:
    replay = FixedReplayBuffer(folder, None, (84, 84), 4, 50_000, 32, num_buffers=count)
    assert replay.count_transitions() > 49_000 * count


def unpack_whole(folder: Path, count: int) -> None:
    """As Dopamine reads a shard, and on as many threads as there are cores here."""

    def unpack(suffix: int) -> None:
        for name in COLUMNS:
            with gzip.open(folder / f"$store$_{name}_ckpt.{suffix}.gz") as file:
                np.load(file)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(unpack, range(count)))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), 20)

        def run(way: str, count: int) -> tuple[float, float]:
            child = in_new_process("-m", "benchmarks.shard_loading", way, folder, count)
            return float(child.output), child.peak_bytes / 1e6

        pairs = [(run("load", 4), run("unpack_whole", 4)) for _ in range(3)]
        for label, runs in zip(
            ("4 shards", "4 shards, whole"), zip(*pairs, strict=True), strict=True
        ):
            times, peaks = zip(*runs, strict=True)
            yield label, f"{spread(times)} s, peak {max(peaks):,.0f} MB"
        yield "Their ratio", spread([whole[0] / ours[0] for ours, whole in pairs], 1)
        yield "20 shards", "{:.2f} s, peak {:,.0f} MB".format(*run("load", 20))


if __name__ == "__main__":
    if sys.argv[1:]:
        way = {"load": load, "unpack_whole": unpack_whole}[sys.argv[1]]
        print(seconds(way, Path(sys.argv[2]), int(sys.argv[3])))
    else:
        show(rows())
