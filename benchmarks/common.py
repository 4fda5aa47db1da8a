"""Real frames to measure with, and ways to measure."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import gin
import numpy as np

from agents import ReplayAgent
from runner.config.agent_names import agent_class
from runner.envs.atari_lib import create_atari_environment
from runner.envs.factory import EnvFactory
from runner.run_experiment import create_agent, load_gin_configs
from runner.training.loop import Loop
from runner.training.stop_rules import ExactTrainingSteps, Rule

Row = tuple[str, str]  # What was measured, and the figure.


def show(rows: Iterable[Row]) -> None:
    """A Markdown table, a row at a time."""
    print("| Measure | Figure |\n|---|---|")
    for measure, figure in rows:
        print(f"| {measure} | {figure} |", flush=True)


class Training:
    """A preset's agent in the runner's loop, at its final epsilon, after a short warm-up."""

    def __init__(self, preset: str, *bindings: str, learns: bool = True) -> None:
        load_gin_configs(preset, bindings)
        agent_type = agent_class(gin.query_parameter("create_agent.agent_name"))
        self.num_envs = gin.get_bindings("Runner").get("num_envs", 1)
        for name, value in {
            "min_replay_history": 40 * self.num_envs,
            "epsilon_decay_period": 1,
        }.items():
            if learns and issubclass(agent_type, ReplayAgent):
                gin.bind_parameter(f"{agent_type.__name__}.{name}", value)
        envs = EnvFactory(create_atari_environment)
        self.agent = create_agent(envs, num_envs=self.num_envs)
        self._loop = Loop(envs.vector(self.num_envs), self.agent, None, self.agent.stopwatch)

    def play(self, steps: int, rule_type: type[Rule] = ExactTrainingSteps) -> float:
        """Returns steps/s."""
        rule, started = rule_type(steps), time.perf_counter()
        for _ in self._loop.run(rule):
            if rule.steps >= steps:
                break
        self.agent.learner.wait()
        return rule.steps / (time.perf_counter() - started)

    def compile(self) -> None:
        while not self.agent.updates:
            self.play(self.num_envs)
        self.play(2 * self.num_envs)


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


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Child(NamedTuple):
    output: str
    peak_bytes: int


def in_new_process(
    *arguments: object, python: str = sys.executable, env: dict[str, str] | None = None
) -> Child:
    """Runs Python with these arguments, for a peak of memory that is that work's alone."""
    # A forked child would inherit this process's peak, so a small Python starts it.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, python, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise RuntimeError(done.stderr)
    *lines, kilobytes = done.stdout.splitlines()
    return Child("\n".join(lines), int(kilobytes) * 1024)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"
