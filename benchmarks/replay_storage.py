"""What a step of MsPacman costs in memory and on disk, and how a save's time grows.

The replay is filled by repeating 20,000 real steps. Blocks of 16 frames are compressed apart, so
the repeats save nothing.
"""

import itertools
import statistics
import tempfile

import psutil

from agents import RainbowAgent
from benchmarks.common import random_play, seconds, spread
from replay.archive import ReplayArchive
from runner.checkpoints import Checkpoints
from runner.run_directory import RunDirectory

STEPS_BETWEEN_SAVES = 25_000


def main() -> None:
    steps = itertools.cycle(list(zip(*random_play("MsPacman", 20_000), strict=True)))
    agent = RainbowAgent(num_actions=9)

    def add(count: int) -> None:
        for record in itertools.islice(steps, count):
            agent.replay.add(*record)
        agent.replay.count_transitions()  # As training would, by sampling.

    before = psutil.Process().memory_info().rss
    for _ in range(1000):
        add(1000)
    grown = psutil.Process().memory_info().rss - before
    print(f"Memory, with the sum tree: {grown / 1e6:.0f} bytes a step")

    del agent.replay
    with tempfile.TemporaryDirectory() as folder:
        run = RunDirectory(folder)
        archive, checkpoints = ReplayArchive(run.replay), Checkpoints(run)
        times = {}
        for stored in range(STEPS_BETWEEN_SAVES, 1_100_000, STEPS_BETWEEN_SAVES):
            add(STEPS_BETWEEN_SAVES)
            times[stored] = seconds(
                lambda: checkpoints.commit({"agent": agent.state(archive)}, archive)
            )
        on_disk = sum(path.stat().st_size for path in run.replay.iterdir())
        print(f"Disk: {on_disk / 1e6:.0f} bytes a step, and 8 for the priorities in each save")

        small, large = (
            [t for n, t in times.items() if abs(n - size) <= 50_000] for size in (250_000, 10**6)
        )
        ratio = statistics.median(large) / statistics.median(small)
        print(f"A save: {spread(small)} s at 250,000 steps, {spread(large)} s at 1M: {ratio:.2f}x")
        resume = seconds(
            lambda: checkpoints.load_newest(lambda s: agent.load_state(s["agent"], archive))
        )
        print(f"Reading the save of 1M steps: {resume:.2f} s")


if __name__ == "__main__":
    main()
