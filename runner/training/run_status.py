"""How far a run is, in words."""

import collections
import math

import numpy as np

from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.output import console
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

        key = f"{phase.name}_episode_returns"
        earlier = [score for row in self._rows[-_RECENT_EPISODES:] for score in row[key]]
        recent = (earlier + phase.rule.episodes().returns)[-_RECENT_EPISODES:]
        parts = [
            f"Iteration {len(self._rows)}: {phase.name} {spent:,}/{budget:,}",
            f"{rate:,.0f} steps/s",
            f"return {np.mean(recent):.1f}" if recent else "no return yet",
            self._time_left(rate),
        ]
        return min(spent / budget, 1.0), ", ".join(parts)

    def _recent_rate(self, phase: Phase, steps: int) -> float:
        """Steps/s over the last few seconds, since they are far faster before learning starts."""
        if self._sampled != (current := (len(self._rows), phase.name)):
            self._sampled, self._samples = current, collections.deque([(0.0, 0)])
        while len(self._samples) > 1 and phase.seconds - self._samples[1][0] > _RECENT_SECONDS:
            self._samples.popleft()
        then, steps_then = self._samples[0]
        self._samples.append((phase.seconds, steps))
        return (steps - steps_then) / (phase.seconds - then)

    def _time_left(self, current_rate: float) -> str:
        """Evaluation is far faster than training, so it counts only once it has been timed."""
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
        """The latest steps/s that is known of it."""
        recorded = (row[f"{phase.name}_steps_per_second"] for row in reversed(self._rows))
        return self._rates.get(phase.name) or next(filter(None, recorded), None)

    def _episode_length(self) -> int:
        recorded = (row["eval_episode_lengths"] for row in reversed(self._rows))
        lengths = next(filter(None, recorded), self._training.rule and self._training.rule.lengths)
        return int(np.mean(lengths or [0]))


def summary(row: Tree) -> str:
    """One line for a finished iteration."""
    parts = [console.counted(row["agent_steps"], "step")]
    for name in ("train", "eval"):
        if (rate := row[f"{name}_steps_per_second"]) is not None:
            count, mean = len(row[f"{name}_episode_returns"]), row[f"{name}_average_return"]
            episodes = console.counted(count, "episode")
            score = f"return {mean:.1f} over {episodes}" if count else "no episode ended"
            parts.append(f"{name}: {score}, {rate:,.0f} steps/s")
    return f"Iteration {row['iteration']}: {'; '.join(parts)}"
