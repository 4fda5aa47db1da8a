"""Rainbow's replay on MsPacman: its operations, its share of training, its size and its saves.

It is filled by repeating 10,000 real steps. Sizes are of those steps alone, since a segment
holds a repeated block once.
"""

import itertools
import tempfile
import timeit
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agents import saves
from benchmarks.common import Row, Training, random_play, seconds, show, spread
from replay.disk.archive import ReplayArchive
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from runner.runs.checkpoints import Checkpoints
from runner.runs.run_directory import RunDirectory

STEPS_BETWEEN_SAVES = 25_000


def sizes(records: list[tuple]) -> Row:
    tracemalloc.start()
    replay = PrioritizedReplayBuffer((84, 84), 4, len(records), 32, compress=True)
    for record in records:
        replay.add(*record)
    replay.count_transitions()
    memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        ReplayArchive(Path(folder)).save(replay)
        disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    figures = (f"{size / len(records):.0f} bytes" for size in (memory, disk))
    return "A step in memory, with the sum tree; on disk", "; ".join(figures)


def rows() -> Iterator[Row]:
    records = list(zip(*random_play("MsPacman", 10_000), strict=True))
    yield sizes(records)
    steps = itertools.cycle(records)
    training = Training("rainbow.gin", "create_atari_environment.game_name = 'MsPacman'")
    agent, replay = training.agent, training.agent.replay

    def add(count: int) -> None:
        for record in itertools.islice(steps, count):
            replay.add(*record)
        replay.count_transitions()  # As training would, by sampling.

    def operations() -> str:
        indices, losses = replay.sample_transition_batch().indices, np.ones(32)
        sample = timeit.timeit(replay.sample_transition_batch, number=200) / 200
        update = timeit.timeit(lambda: replay.update_priorities(indices, losses), number=200) / 200
        return f"{seconds(add, 1000) * 1e3:.0f} µs; {sample * 1e3:.2f} ms; {update * 1e3:.2f} ms"

    for stored in range(1000, 1_000_001, 1000):
        add(1000)
        if stored in (100_000, 1_000_000):
            yield f"Add a step; sample 32; update 32 priorities, at {stored:,}", operations()

    with tempfile.TemporaryDirectory() as folder:
        run = RunDirectory(folder)
        archive, checkpoints = ReplayArchive(run.replay), Checkpoints(run)

        def save() -> None:
            checkpoints.commit({"agent": saves.state(agent, archive)}, archive)

        save()
        times = []
        for _ in range(3):
            add(STEPS_BETWEEN_SAVES)
            times.append(seconds(save))
        yield f"A save of 1M steps, {STEPS_BETWEEN_SAVES:,} of them new", f"{spread(times)} s"

        training.compile()
        agent.stopwatch.take()
        training.play(800)
        split = agent.stopwatch.take()
        shares = (f"{part} {spent / sum(split.values()):.1%}" for part, spent in split.items())
        yield "Rainbow's training time with 1M stored", ", ".join(shares)
        resume = seconds(
            checkpoints.load_newest, lambda s: saves.load_state(agent, s["agent"], archive)
        )
        yield "Reading a save of 1M steps", f"{resume:.1f} s"


if __name__ == "__main__":
    show(rows())
