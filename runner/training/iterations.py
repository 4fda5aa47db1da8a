"""A run's iterations: each trains, evaluates, and ends in a row of metrics."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agents import seeds
from agents.base_agent import BaseAgent
from agents.intervener import Intervener
from agents.protocols import Intervention
from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.envs.factory import EnvFactory
from runner.runs.history import History
from runner.training.experience import Experience
from runner.training.phase import PlayedPhase
from runner.training.stop_rules import EpisodeCount, EpisodesPastSteps


class Parts(NamedTuple):
    agent: BaseAgent
    envs: EnvFactory
    eval_envs: EnvFactory
    experience: Experience
    interventions: Sequence[Intervention]
    measure: Callable[[Tree], dict[str, float]]  # More scalars for an iteration's row.


class Iterations:
    """A run's phases and their progress. `Saver` saves it, and the sinks log its rows."""

    def __init__(self, plan: Plan, parts: Parts, history: History) -> None:
        self._plan, self._parts, self._agent = plan, parts, parts.agent
        self.history = history
        self._first_step = parts.agent.training_steps  # Above 0 for an agent that was loaded.
        self._intervener = Intervener(parts.agent, parts.interventions, self._first_step)
        self.training = parts.experience.phase(self._intervener.steps_until_due)
        self.evaluation = PlayedPhase(
            "eval",
            parts.eval_envs,
            plan.num_eval_envs or plan.num_envs,
            parts.agent,
            plan,
            EpisodeCount if plan.evaluation_episodes else EpisodesPastSteps,
        )
        self._origin = time.monotonic()

    @property
    def finished(self) -> bool:
        plan, history = self._plan, self.history
        return len(history) >= plan.num_iterations or history.has_reached(plan.successful_score)

    def close(self) -> None:
        self.training.close()
        self.evaluation.close()

    def play(self) -> Iterator[None]:
        """Plays the next iteration, or the rest of it. Yields wherever the run can be saved."""
        plan, iteration, budget = self._plan, len(self.history), self._plan.training_steps
        if plan.num_envs > 1 and iteration:  # Vector steps overshoot a budget, and would drift.
            budget = (
                self._first_step + (iteration + 1) * budget - self.history.rows[-1]["agent_steps"]
            )
        training_seed = self._parts.experience.seed(plan.seed, iteration)
        evaluation_seed = seeds.derive(plan.seed, seeds.Stream.EVALUATION_ENVS, iteration)
        for phase, its_budget, seed in (
            (self.training, budget, training_seed),
            (self.evaluation, plan.evaluation_budget, evaluation_seed),
        ):
            for _ in phase.play(its_budget, seed):
                self._intervener.catch_up()
                yield

    def finish(self) -> Tree:
        """Ends the iteration that was played, and returns the row that it adds to the history."""
        agent, iteration = self._agent, len(self.history)
        row = {
            "iteration": iteration,
            "agent_steps": agent.training_steps,
            "frames": agent.training_steps * self._parts.envs.frames_per_step,
            "updates": agent.updates,
            "elapsed_seconds": time.monotonic() - self._origin,
            **self.training.take_metrics(),
            **self.evaluation.take_metrics(),
            "loss": None,
            **agent.take_metrics(),
            **{f"{part}_seconds": spent for part, spent in agent.stopwatch.take().items()},
        }
        row |= self._intervener.metrics()
        row |= self._parts.measure(row)
        self.history.append(row)
        return row

    def state(self) -> Tree:
        """All that a save holds but the agent and the history."""
        return {
            "training": self.training.state(),
            "evaluation": self.evaluation.state(),
            "elapsed_seconds": time.monotonic() - self._origin,
            "interventions": self._intervener.state(),
            "first_step": self._first_step,
        }

    def restore(self, state: Tree) -> None:
        if "interventions" in state:
            self._intervener.load_state(state["interventions"])
        self._first_step = state.get("first_step", 0)
        self.training.restore(state["training"])
        self.evaluation.restore(state["evaluation"])
        self._origin = time.monotonic() - state["elapsed_seconds"]
