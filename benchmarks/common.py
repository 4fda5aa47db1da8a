"""Real frames to measure with, and ways to measure."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from runner.envs.atari_lib import create_atari_environment


class Play(NamedTuple):
    frames: np.ndarray  # uint8 [n, 84, 84]
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray


def random_play(game: str, steps: int) -> Play:
    env = create_atari_environment(game)
    play = Play(
        np.zeros((steps, 84, 84), np.uint8),
        np.random.default_rng(0).integers(env.action_space.n, size=steps, dtype=np.int32),
        np.zeros(steps, np.float32),
        np.zeros(steps, np.uint8),
    )
    frame, _ = env.reset(seed=0)
    for t, action in enumerate(play.actions):
        play.frames[t] = frame[..., 0]
        frame, play.rewards[t], play.terminals[t], _, _ = env.step(action)
        if play.terminals[t]:
            frame, _ = env.reset()
    return play


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Child(NamedTuple):
    output: str
    peak_bytes: int


def in_new_process(*arguments: object) -> Child:
    """Runs Python with these arguments, for a peak of memory that is that work's alone."""
    # A forked child would inherit this process's peak, so a small Python starts it.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, *map(str, arguments)]
    *lines, kilobytes = subprocess.check_output(command, text=True).splitlines()
    return Child("\n".join(lines), int(kilobytes) * 1024)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"
