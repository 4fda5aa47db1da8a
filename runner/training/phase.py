"""A run's training or its evaluation: a loop, its environments, and the rule now in force."""

import abc
import dataclasses
import time
from collections.abc import Callable, Iterator

import numpy as np

from agents import Agent
from agents.backend.stopwatch import Stopwatch
from replay.disk.storage import Tree
from runner.envs.resumable import ResumableEnv
from runner.output import console
from runner.training.loop import Loop
from runner.training.stop_rules import Rule


class Phase(abc.ABC):
    def __init__(self, name: str, rule_type: type[Rule], stopwatch: Stopwatch) -> None:
        self.name = name  # The prefix of its metrics.
        self.rule: Rule | None = None  # None until the phase's turn comes in an iteration.
        self.seconds = 0.0
        self._rule_type = rule_type
        self._stopwatch = stopwatch

    def play(self, budget: int, seed: np.random.SeedSequence) -> Iterator[None]:
        """Starts this iteration's turn, or goes on with it. Yields after every round."""
        if self.rule is None:
            self.rule, self.seconds = self._rule_type(budget), 0.0
        if self.rule.finished:
            return
        rounds = self._rounds(self.rule, seed)
        started = time.perf_counter()
        for _ in rounds:
            self.seconds += time.perf_counter() - started
            yield
            started = time.perf_counter()  # Time spent on saves is left out.

    @abc.abstractmethod
    def _rounds(self, rule: Rule, seed: np.random.SeedSequence) -> Iterator[None]: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def take_metrics(self) -> Tree:
        """Ends the turn."""
        rule, self.rule = self.rule, None
        returns, lengths = rule.episodes() if rule else ([], [])
        return {
            f"{self.name}_average_return": float(np.mean(returns)) if returns else None,
            f"{self.name}_episode_returns": returns,
            f"{self.name}_episode_lengths": lengths,
            f"{self.name}_steps_per_second": rule.steps / self.seconds
            if rule and rule.steps
            else None,
        }

    def state(self) -> Tree:
        rule = dataclasses.asdict(self.rule) if self.rule else None
        return {"rule": rule, "seconds": self.seconds, "parts": self._stopwatch.seconds}

    def restore(self, state: Tree) -> None:
        self.rule = self._rule_type(**state["rule"]) if state["rule"] else None
        self.seconds = state["seconds"]
        self._stopwatch.seconds.update(state.get("parts", {}))


class PlayedPhase(Phase):
    def __init__(
        self,
        name: str,
        create_env: Callable[[], ResumableEnv],
        agent: Agent,
        max_episode_len: int,
        rule_type: type[Rule],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        super().__init__(name, rule_type, stopwatch or Stopwatch())
        self._create_env = create_env
        self._agent = agent
        self._max_episode_len = max_episode_len
        self._opened: tuple[ResumableEnv, Loop] | None = None

    def _open(self) -> tuple[ResumableEnv, Loop]:
        """Environments are made on first use, since a run may never evaluate."""
        if self._opened is None:
            env = self._create_env()
            self._opened = env, Loop(env, self._agent, self._max_episode_len, self._stopwatch)
        return self._opened

    def close(self) -> None:
        if self._opened:
            self._opened[0].close()

    def _rounds(self, rule: Rule, seed: np.random.SeedSequence) -> Iterator[None]:
        """Training is seeded once, and evaluation at the start of each turn."""
        env, loop = self._open()
        if not env.histories or (rule.evaluates and not rule.steps):
            env.seed(seed)
        return loop.run(rule)

    def state(self) -> Tree:
        games = None
        if self._opened and self._opened[1].observations is not None:
            env, loop = self._opened
            games = {"env": env.state(), "returns": loop.returns, "lengths": loop.lengths}
        return super().state() | {"games": games}

    def restore(self, state: Tree) -> None:
        super().restore(state)
        if (games := state["games"]) is None:
            return
        (env, loop), done = self._open(), 0.0

        def on_progress(fraction: float) -> None:
            nonlocal done
            done = fraction
            tick()

        with console.progress(
            lambda: (done, f"Replaying the games in progress: {done:.0%}")
        ) as tick:
            loop.observations = env.restore(games["env"], on_progress)
        loop.returns[:], loop.lengths[:] = games["returns"], games["lengths"]
        if loop.observations is None:
            console.warn(
                f"The {self.name} environments did not repeat their saved games, so those episodes "
                "start again. The run goes on, and will differ from an unbroken one."
            )
