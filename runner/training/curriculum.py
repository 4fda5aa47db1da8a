"""Which environments a run trains and is evaluated on, in each iteration."""

from collections.abc import Sequence
from typing import NamedTuple

from replay.disk.storage import Tree
from replay.errors import SettingError
from runner.config.plan import Plan
from runner.envs import tasks
from runner.envs.factory import EnvFactory

_NEED_TASKS = (
    "iterations_per_task",
    "evaluated_tasks",
    "switch_clears_replay",
    "switch_restarts_exploration",
)


class Stage(NamedTuple):
    training: EnvFactory
    evaluation: EnvFactory


class Curriculum:
    """A run without `Runner.tasks` has one stage."""

    def __init__(self, plan: Plan) -> None:
        self._iterations_per_task, self._has_tasks = plan.iterations_per_task, bool(plan.tasks)
        for name in _NEED_TASKS:
            if not plan.tasks and getattr(plan, name) not in (getattr(Plan, name), []):
                raise SettingError(f"Runner.{name} needs Runner.tasks, such as ['Boxing'].")
        if plan.tasks and plan.replay_dir:
            raise SettingError("An offline run has one dataset, so it cannot take Runner.tasks.")
        count = len(tasks.parse(plan.tasks)) or 1
        tasks.parse(plan.evaluated_tasks)  # Each list is checked before they are joined.
        parsed: Sequence[tasks.Task | None]
        parsed = tasks.parse([*plan.tasks, *plan.evaluated_tasks]) or [None]

        def stage(task: tasks.Task | None) -> Stage:
            training = EnvFactory(plan.create_environment_fn, task)
            create = plan.create_eval_environment_fn
            return Stage(training, EnvFactory(create, task) if create else training)

        by_task = {task: stage(task) for task in dict.fromkeys(parsed)}
        self.stages = [by_task[task] for task in parsed[:count]]
        evaluated = (by_task[task].evaluation for task in parsed[count:])
        self.also_evaluated = {envs.task: envs for envs in evaluated}
        self.environments = [envs for each in by_task.values() for envs in each]
        self.first = self.stages[0].training

    def at(self, iteration: int) -> Stage:
        return self.stages[iteration // self._iterations_per_task % len(self.stages)]

    def describe(self) -> Tree:
        cycle = {"tasks": [stage.training.task for stage in self.stages]} if self._has_tasks else {}
        return self.first.describe() | cycle
