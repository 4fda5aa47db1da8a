"""Refuses a run that would go on training after its learning rate has annealed to 0."""

import ast
from collections.abc import Iterator, Mapping

from agents.agent import BaseAgent
from replay.errors import SettingError
from runner.config.plan import Plan
from runner.config.resolved_config import ResolvedConfig
from runner.runs import checkpoints
from runner.runs.run_directory import RunDirectory
from runner.training.start.fork import Fork, has_succeeded

_TOLERANCE = 1.01  # A round anneal_end may fall just short of the run's last update.


def require_above_zero(
    plan: Plan,
    config: ResolvedConfig,
    agent: BaseAgent,
    run: RunDirectory,
    fork: Fork | None,
    tasks: Mapping[str, str],
) -> None:
    """Checks the iterations that remain. `agent` must not have loaded the run's save yet."""
    if not (ends := dict(_ends_at_zero(config.values))):
        return
    rows, is_unchanged = fork.rows if fork else [], False
    if not fork and checkpoints.has_save(run) and (state := checkpoints.read_newest(run)):
        rows = state["rows"]
        changes = config.changes_from(run.description()["settings"])
        is_unchanged = "Runner.num_iterations" not in changes
    if len(rows) >= plan.num_iterations or has_succeeded(rows, plan, tasks):
        return
    schedule = agent.update_schedule(offline=plan.replay_dir is not None)

    def planned(iterations: int) -> int:
        return schedule.updates_by(agent.training_steps + iterations * plan.training_steps)

    made = rows[-1]["updates"] if rows else agent.updates
    overrun = made - planned(len(rows))
    if is_unchanged:  # Iterations overrun their steps, and what could start must be able to resume.
        overrun = min(overrun, 0)
    before_last, total = (planned(plan.num_iterations - left) + overrun for left in (1, 0))
    for owner, end in ends.items():
        if total > _TOLERANCE * end or before_last >= end:
            is_new = not (fork or run.run_json.exists())
            raise SettingError(
                f"The learning rate is 0 from update {end:,.0f}, which is {owner}.anneal_end, and "
                f"this run would go on to about update {total:,}. Bind {owner}.rate_after_annealing"
                f" to the rate that it should go on with{', or raise anneal_end' * is_new}."
            )


def _ends_at_zero(settings: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    """Each optimizer whose rate anneals to 0 and stays there, with the update at which it does."""
    for name, text in settings.items():
        owner, parameter = name.rsplit(".", 1)
        is_zero = parameter == "rate_after_annealing" and _number(text) == 0
        if is_zero and (end := _number(settings.get(f"{owner}.anneal_end", "None"))):
            yield owner, end


def _number(text: str) -> float | None:
    """A setting's number, or None if a function computes it."""
    return None if text.startswith(("@", "%", "<")) else ast.literal_eval(text)
