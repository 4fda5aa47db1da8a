"""Random play into Rainbow's replay, beside the bare vector emulator: Pong, 16 environments."""

from collections.abc import Iterator

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from benchmarks.common import Row, Training, in_new_process, seconds, show, spread

NUM_ENVS, ROUNDS = 16, 400


def rows() -> Iterator[Row]:
    warm_up = "RainbowAgent.min_replay_history = 1e9"
    ours = Training("rainbow.gin", f"Runner.num_envs = {NUM_ENVS}", warm_up, learns=False)
    ours.play(NUM_ENVS)
    bare = AtariVectorEnv("pong", NUM_ENVS, repeat_action_probability=0.25, stack_num=1)
    bare.reset()

    def step_bare() -> None:
        for actions in np.random.default_rng(0).integers(6, size=(ROUNDS, NUM_ENVS)):
            bare.step(actions)

    steps = NUM_ENVS * ROUNDS
    own, theirs = np.transpose([(ours.play(steps), steps / seconds(step_bare)) for _ in range(3)])
    yield "Collection into replay, steps/s", spread(own, 0)
    yield "… the bare emulator", f"{spread(theirs, 0)}; ratio {spread(own / theirs)}"
    start = ["-m", "runner.train", "--gin_files=rainbow.gin", "--dry_run"]
    yield "Start-up, to a built agent", f"{seconds(in_new_process, *start):.1f} s"


if __name__ == "__main__":
    show(rows())
