"""Random play into Rainbow's replay, beside the bare vector emulator: Pong, 16 environments."""

from collections.abc import Iterator

from benchmarks.common import (
    BareEmulators,
    Row,
    Training,
    beside_bare,
    in_new_process,
    seconds,
    show,
)

NUM_ENVS, STEPS = 16, 6400


def rows() -> Iterator[Row]:
    warm_up = "RainbowAgent.min_replay_history = 1e9"
    ours = Training("rainbow.gin", f"Runner.num_envs = {NUM_ENVS}", warm_up, learns=False)
    ours.play(100 * NUM_ENVS)
    yield "Collection into replay", beside_bare(ours, BareEmulators(NUM_ENVS), STEPS)
    start = ["-m", "runner.train", "--gin_files=rainbow.gin", "--dry_run"]
    yield "Start-up, to a built agent", f"{seconds(in_new_process, *start):.1f} s"


if __name__ == "__main__":
    show(rows())
