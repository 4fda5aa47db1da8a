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
from runner.envs import tasks
from runner.envs.factory import STATISTICS, EnvFactory
from runner.runs.history import History
from runner.training.curriculum import Curriculum, Stage
from runner.training.experience import Experience
from runner.training.phase import PlayedPhase
from runner.training.stop_rules import EpisodeCount, EpisodesPastSteps


class Parts(NamedTuple):
    agent: BaseAgent
    curriculum: Curriculum
    experience: Experience
    interventions: Sequence[Intervention]
    measure: Callable[[Tree], dict[str, float]]  # More scalars for an iteration's row.


class Iterations:
    """A run's phases and their progress. `Saver` saves it, and the sinks log its rows."""

    def __init__(self, plan: Plan, parts: Parts, history: History) -> None:
        self._plan, self._parts, self._agent = plan, parts, parts.agent
        self.history = history
        self._first_step = parts.agent.training_steps  # Above 0 for an agent that was loaded.
        self._intervener = Intervener(
            parts.agent,
            parts.interventions,
            self._first_step,
            replay_is_cleared=plan.switch_clears_replay,
        )
        self.training = parts.experience.phase(self._intervener.steps_until_due)
        self.task = parts.curriculum.first.task  # The task of the latest training steps.
        self.evaluation = self._evaluation_on(parts.curriculum.at(0).evaluation)
        others = parts.curriculum.also_evaluated
        self._others = {task: self._evaluation_on(envs) for task, envs in others.items()}
        self._origin = time.monotonic()

    def _evaluation_on(self, envs: EnvFactory) -> PlayedPhase:
        plan = self._plan
        rule = EpisodeCount if plan.evaluation_episodes else EpisodesPastSteps
        return PlayedPhase(
            "eval", envs, plan.num_eval_envs or plan.num_envs, self._agent, plan, rule
        )

    @property
    def finished(self) -> bool:
        plan, history = self._plan, self.history
        return len(history) >= plan.num_iterations or history.has_reached(plan.successful_score)

    @property
    def game(self) -> str | None:
        """The game of the latest training steps."""
        return tasks.game_of(self.task) or None

    def close(self) -> None:
        for phase in (self.training, self.evaluation, *self._others.values()):
            phase.close()

    def switch_if_due(self, write_replay: Callable[[], None]) -> None:
        """Call before `play`. `write_replay` ends a segment, so that each holds one game."""
        stage, agent = self._parts.curriculum.at(len(self.history)), self._agent
        if stage.training.task == self.task:
            return
        agent.cut_episodes()
        write_replay()
        self._move_to(stage)
        if self._plan.switch_clears_replay:
            agent.forget_replay()
        if self._plan.switch_restarts_exploration:
            agent.restart_exploration()

    def _move_to(self, stage: Stage) -> None:
        self.task = stage.training.task
        self.training.move_to(stage.training)
        self.evaluation.move_to(stage.evaluation)

    def play(self) -> Iterator[None]:
        """Plays the next iteration, or the rest of it. Yields wherever the run can be saved."""
        plan, iteration, budget = self._plan, len(self.history), self._plan.training_steps
        if plan.num_envs > 1 and iteration:  # Vector steps overshoot a budget, and would drift.
            budget = (
                self._first_step + (iteration + 1) * budget - self.history.rows[-1]["agent_steps"]
            )
        training_seed = self._parts.experience.seed(plan.seed, iteration)
        evaluation_seed = seeds.derive(plan.seed, seeds.Stream.EVALUATION_ENVS, iteration)
        evaluation = plan.evaluation_budget * plan.evaluates(iteration)
        others = [phase for task, phase in self._others.items() if task != self.task]
        for phase, its_budget, seed in (
            (self.training, budget, training_seed),
            *((phase, evaluation, evaluation_seed) for phase in (self.evaluation, *others)),
        ):
            if phase is not self.training:
                phase.start_from(self.training.statistics())
            for _ in phase.play(its_budget, seed):
                self._intervener.catch_up()
                yield

    def finish(self) -> Tree:
        """Ends the iteration that was played, and returns the row that it adds to the history."""
        agent, iteration = self._agent, len(self.history)
        row = {
            "iteration": iteration,
            "task": self.task,
            "agent_steps": agent.training_steps,
            "frames": agent.training_steps * self._parts.curriculum.first.frames_per_step,
            "updates": agent.updates,
            "elapsed_seconds": time.monotonic() - self._origin,
            **self.training.take_metrics(),
            **self.evaluation.take_metrics(),
            "loss": None,
            **agent.take_metrics(),
            **{f"{part}_seconds": spent for part, spent in agent.stopwatch.take().items()},
        }
        if self._plan.evaluation_budget and row["eval_steps_per_second"] is None:
            row["evaluation_skipped"] = True
        for task, phase in self._others.items():
            scores = row if task == self.task else phase.take_metrics()
            row[f"eval_average_return/{task}"] = scores["eval_average_return"]
        row |= self._intervener.metrics()
        row |= self._parts.measure(row)
        self.history.append(row)
        return row

    def state(self) -> Tree:
        """All that a save holds but the agent and the history."""
        return {
            "training": self.training.state(),
            "evaluation": self.evaluation.state(),
            "other_evaluations": {task: phase.state() for task, phase in self._others.items()},
            "task": self.task,
            STATISTICS: self.training.statistics(),
            "elapsed_seconds": time.monotonic() - self._origin,
            "interventions": self._intervener.state(),
            "first_step": self._first_step,
        }

    def branch(self, *, reseed: bool, new_interventions: bool) -> None:
        """After a fork, reseeds the environments and clears the interventions' memory."""
        if reseed:
            stream = seeds.Stream.TRAINING_ENVS
            self.training.reseed(seeds.derive(self._plan.seed, stream, len(self.history)))
        if new_interventions:
            self._intervener.forget()

    def restore(self, state: Tree) -> None:
        self._intervener.load_state(state["interventions"])
        self._first_step = state["first_step"]
        stage = self._parts.curriculum.at(len(self.history))
        task, training = state["task"], state["training"]
        if task != stage.training.task:  # A switch comes first, and leaves the saved games.
            training = training | {"games": None}
        elif task != self.task:
            self._move_to(stage)
        self.task = task
        self.training.start_from(state.get(STATISTICS, {}))
        self.training.restore(training)
        self.evaluation.restore(state["evaluation"])
        for other, saved in state["other_evaluations"].items():
            if other in self._others:
                self._others[other].restore(saved)
        self._origin = time.monotonic() - state["elapsed_seconds"]
