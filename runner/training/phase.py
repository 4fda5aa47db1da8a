"""A run's training or its evaluation: a loop, its environments, and the rule now in force."""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Iterator

import numpy as np

from agents import seeds
from agents.agent import BaseAgent
from agents.backend.stopwatch import Stopwatch
from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.envs.factory import EnvFactory
from runner.envs.vector import RunEnv
from runner.output import console
from runner.training.loop import Loop
from runner.training.stop_rules import MOST_LISTED, Rule


class Phase(abc.ABC):
    """Training or evaluation. It takes one turn in each iteration, which can be resumed."""

    def __init__(self, name: str, rule_type: type[Rule], stopwatch: Stopwatch) -> None:
        self.name = name  # The prefix of its metrics.
        self.rule: Rule | None = None  # None until the phase's turn comes in an iteration.
        self.seconds = 0.0
        self._statistics: Tree = {}
        self._rule_type = rule_type
        self._stopwatch = stopwatch

    def play(self, budget: int, seed: np.random.SeedSequence) -> Iterator[None]:
        """Starts this iteration's turn, or goes on with it. Yields after every step or chunk."""
        if self.rule is None:
            self.rule, self.seconds = self._rule_type(budget), 0.0
        if self.rule.finished:
            return
        steps = self._steps(self.rule, seed)
        started = time.perf_counter()
        for _ in steps:
            self.seconds += time.perf_counter() - started
            yield
            started = time.perf_counter()  # Time spent on saves is left out.

    @abc.abstractmethod
    def _steps(self, rule: Rule, seed: np.random.SeedSequence) -> Iterator[None]: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def seed(self, run_seed: int, iteration: int) -> np.random.SeedSequence:
        """The seed of the phase's turn in that iteration."""

    def statistics(self) -> Tree:
        """The running moments of the environments' normalising wrappers."""
        return self._statistics

    def start_from(self, statistics: Tree) -> None:
        """Sets the moments that new environments, and each evaluation, begin with."""
        self._statistics = statistics

    def take_metrics(self) -> Tree:
        """Ends the phase's turn in this iteration, and returns its part of the row."""
        rule, self.rule = self.rule, None
        returns, lengths = rule.episodes() if rule else ([], [])
        infos = rule.info_means() if rule else {}
        count = rule.num_episodes if rule else 0
        return {
            f"{self.name}_average_return": rule.average_return() if rule else None,
            **({f"{self.name}_episodes": count} if count > MOST_LISTED else {}),
            f"{self.name}_episode_returns": returns[-MOST_LISTED:],
            f"{self.name}_episode_lengths": lengths[-MOST_LISTED:],
            f"{self.name}_steps_per_second": rule.steps / self.seconds
            if rule and rule.steps
            else None,
        } | {f"{self.name}_info/{name}": mean for name, mean in infos.items()}

    def state(self) -> Tree:
        rule = dataclasses.asdict(self.rule) if self.rule else None
        return {"rule": rule, "seconds": self.seconds, "parts": self._stopwatch.seconds}

    def restore(self, state: Tree) -> None:
        self.rule = self._rule_type(**state["rule"]) if state["rule"] else None
        self.seconds = state["seconds"]
        self._stopwatch.seconds.update(state["parts"])


class PlayedPhase(Phase):
    """A phase in which the agent plays.

    `until_needed` gives the agent steps after which the host must have a turn.
    """

    def __init__(
        self,
        name: str,
        envs: EnvFactory,
        num_envs: int,
        agent: BaseAgent,
        plan: Plan,
        rule_type: type[Rule],
        until_needed: Callable[[], float] = lambda: math.inf,
    ) -> None:
        super().__init__(name, rule_type, Stopwatch() if rule_type.evaluates else agent.stopwatch)
        self._envs, self._num_envs, self._agent, self._plan = envs, num_envs, agent, plan
        self._until_needed = until_needed
        self._opened: tuple[RunEnv, Loop] | None = None

    def _open(self) -> tuple[RunEnv, Loop]:
        """Environments are made on first use, since a run may never evaluate."""
        if self._opened is None:
            plan = self._plan
            env = self._envs.vector(self._num_envs, frozen=self._rule_type.evaluates)
            env.load_statistics(self._statistics)
            cap = self._envs.episode_cap(plan.max_steps_per_episode)
            loop = Loop(
                env,
                self._agent,
                cap,
                stopwatch=self._stopwatch,
                chunk_steps=plan.chunk_steps,
                until_needed=self._until_needed,
                keeps_steps=plan.keep_replay and not self._rule_type.evaluates,
            )
            self._opened = env, loop
        return self._opened

    def close(self) -> None:
        if self._opened:
            self._opened[0].close()

    def statistics(self) -> Tree:
        return self._opened[0].statistics() if self._opened else self._statistics

    def seed(self, run_seed: int, iteration: int) -> np.random.SeedSequence:
        """Training uses it where its environments are new: at the start, and after a switch."""
        if self._rule_type.evaluates:
            return seeds.derive(run_seed, seeds.Stream.EVALUATION_ENVS, iteration)
        path = [iteration] if self._plan.tasks and iteration else []
        return seeds.derive(run_seed, seeds.Stream.TRAINING_ENVS, *path)

    def move_to(self, envs: EnvFactory) -> None:
        """Leaves any games that are under way, and plays `envs` from the next turn on."""
        self._statistics = self.statistics()
        self.close()
        self._envs, self._opened = envs, None

    def reseed(self, seed: np.random.SeedSequence) -> None:
        """Reseeds the running environments."""
        if self._opened:
            self._opened[0].seed(seed)

    def _steps(self, rule: Rule, seed: np.random.SeedSequence) -> Iterator[None]:
        """Training is seeded once, and evaluation at the start of each turn."""
        env, loop = self._open()
        if not env.has_started or (rule.evaluates and not rule.steps):
            env.seed(seed)
            env.load_statistics(self._statistics)
        return loop.run(rule)

    def state(self) -> Tree:
        return super().state() | {"games": self._opened[1].state() if self._opened else None}

    def restore(self, state: Tree) -> None:
        super().restore(state)
        if not state["games"] or self._open()[1].restore(state["games"]):
            return
        if self.rule and self.rule.evaluates:
            # To drop only the episodes under way would favour short ones.
            self.rule = None
            self._agent.evaluator.feed.cut()
        else:
            self._agent.executor.cut_episodes()
        console.warn(
            f"The {self.name} environments did not repeat their saved games, so new episodes "
            "start. The run is sound, but will differ from an unbroken one."
        )
