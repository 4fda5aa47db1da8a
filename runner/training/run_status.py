"""The lines in which a run tells its progress on the console."""

import collections
import math

import numpy as np

from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.output import console
from runner.runs.metrics import episode_count
from runner.training.phase import Phase

_RECENT_EPISODES = 20
_RECENT_SECONDS = 20.0


class RunStatus:
    """A `console.Status` of the iteration's progress, steps/s, recent return and time left."""

    def __init__(self, plan: Plan, rows: list[Tree], training: Phase, evaluation: Phase) -> None:
        self._plan = plan
        self._rows = rows
        self._training, self._evaluation = training, evaluation
        self._rates: dict[str, float] = {}
        self._sampled: tuple[int, str] | None = None  # The iteration and phase of `_samples`.
        self._samples: collections.deque[tuple[float, int]] = collections.deque()

    def __call__(self) -> tuple[float, str]:
        phase = self._evaluation if self._evaluation.rule else self._training
        assert phase.rule, "The status is asked for only during a phase."
        spent, budget = phase.rule.spent, max(phase.rule.budget, 1)
        rate = self._rates[phase.name] = self._recent_rate(phase, phase.rule.steps)

        recent = phase.rule.episodes().returns
        if phase is self._training:  # An earlier evaluation was of other weights.
            recent = (self._earlier_training_returns() + recent)[-_RECENT_EPISODES:]
        episodes = console.counted(len(recent), "episode")
        parts = [
            f"Iteration {len(self._rows)}: {phase.name} {spent:,}/{budget:,}",
            f"{rate:,.0f} steps/s",
            f"return {np.mean(recent):.1f} over {episodes}" if recent else "no return yet",
            self._time_left(rate),
        ]
        return min(spent / budget, 1.0), ", ".join(parts)

    def _earlier_training_returns(self) -> list[float]:
        """The returns of the latest finished iterations, since the last switch of tasks."""
        plan, done = self._plan, len(self._rows)
        first = done - done % plan.iterations_per_task if len(set(plan.tasks)) > 1 else 0
        rows = self._rows[max(first, done - _RECENT_EPISODES) :]
        return [score for row in rows for score in row["train_episode_returns"][-_RECENT_EPISODES:]]

    def _recent_rate(self, phase: Phase, steps: int) -> float:
        """The phase's steps/s in the last seconds. It is far faster before learning starts."""
        if self._sampled != (current := (len(self._rows), phase.name)):
            self._sampled, self._samples = current, collections.deque([(0.0, 0)])
        while len(self._samples) > 1 and phase.seconds - self._samples[1][0] > _RECENT_SECONDS:
            self._samples.popleft()
        then, steps_then = self._samples[0]
        self._samples.append((phase.seconds, steps))
        return (steps - steps_then) / (phase.seconds - then)

    def _time_left(self, current_rate: float) -> str:
        """Estimates the time left. Evaluation counts only once its own speed has been measured."""
        plan, done = self._plan, len(self._rows)
        steps = self._left(self._training, plan.training_steps, plan.num_iterations - done)
        seconds = steps / (self._rate(self._training) or current_rate)
        turns = math.ceil(plan.num_iterations / plan.evaluate_every) - done // plan.evaluate_every
        if steps := self._left(self._evaluation, plan.evaluation_budget, turns):
            if not (rate := self._rate(self._evaluation)):
                return f"{console.duration(seconds)} left, plus evaluation"
            seconds += steps * (self._episode_length() if plan.evaluation_episodes else 1) / rate
        return f"{console.duration(seconds)} left"

    def _left(self, phase: Phase, budget: int, turns: int) -> int:
        return turns * budget - min(phase.rule.spent if phase.rule else 0, budget)

    def _rate(self, phase: Phase) -> float | None:
        """The phase's latest known speed, in steps/s."""
        recorded = (row[f"{phase.name}_steps_per_second"] for row in reversed(self._rows))
        return self._rates.get(phase.name) or next(filter(None, recorded), None)

    def _episode_length(self) -> int:
        recorded = (row["eval_episode_lengths"] for row in reversed(self._rows))
        lengths = next(filter(None, recorded), self._training.rule and self._training.rule.lengths)
        return int(np.mean(lengths or [0]))


def summary(row: Tree) -> str:
    """Sums up a finished iteration in one line, given its row of metrics.jsonl."""
    parts = [console.counted(row["agent_steps"], "step")]
    for name in ("train", "eval"):
        if (rate := row[f"{name}_steps_per_second"]) is not None:
            count, mean = episode_count(row, name), row[f"{name}_average_return"]
            episodes = console.counted(count, "episode")
            score = f"return {mean:.1f} over {episodes}" if count else "no episode ended"
            parts.append(f"{name}: {score}, {rate:,.0f} steps/s")
    return f"Iteration {row['iteration']}: {'; '.join(parts)}"
