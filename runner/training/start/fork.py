"""What a fork may change of its parent, and what its run.json says of where it came from."""

from collections.abc import Mapping
from pathlib import Path

from agents.agent import BaseAgent
from agents.changes import Changes
from agents.core import weights
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError
from runner.config import allowed_changes
from runner.config.plan import Plan
from runner.config.resolved_config import ResolvedConfig, whole_number
from runner.runs import forks
from runner.runs.history import History
from runner.runs.run_directory import RunDirectory

_POSSIBLE = (
    "A fork can change how the agent learns, explores and is evaluated, its interventions, and "
    "its games by Runner.tasks. For other changes, start a run from the weights with --init_from."
)


class Fork:
    """The state of `parent` after an iteration. By default, the latest that it has."""

    def __init__(self, parent: PathLike, iteration: int | None = None) -> None:
        self.parent = RunDirectory.existing(parent)
        self.description = self.parent.description()
        state = forks.state_after(self.parent, iteration)
        self.rows: list[Tree] = state["rows"]
        self.iteration: int = len(state["rows"]) - 1
        self._agent_steps, self._learner = (
            state["agent"]["training_steps"],
            state["agent"]["learner"],
        )

    def describe(
        self,
        root: Path,
        plan: Plan,
        config: ResolvedConfig,
        agent: BaseAgent,
        tasks: Mapping[str, str],
    ) -> Tree:
        """The fork's entry in run.json. It refuses settings that a fork cannot change."""
        parent = self.parent.root.resolve()
        if root.resolve().is_relative_to(parent):
            raise SettingError(f"A fork never writes to {parent}. Choose a --base_dir outside it.")
        settings = self.description["settings"]
        changes = config.changes_from(settings)
        allowed = {name: allowed_changes.of(name, config.values) for name in changes}
        altering = [name for name in changes if allowed[name] < Changes.ON_RESUME]
        refused = [
            f"  {name}: was {then}, is now {now}"
            for name, (then, now) in changes.items()
            if allowed[name] is Changes.NEVER
            or (name == "Runner.replay_dir" and "None" in (then, now))  # A dataset may only move.
        ]
        if refused:
            raise SettingError(
                "\n".join([f"A fork of {parent} cannot change:", *refused, _POSSIBLE])
            )
        if (wanted := plan.num_iterations) <= self.iteration + 1:
            raise SettingError(
                f"Runner.num_iterations is {wanted}, which leaves a fork after iteration "
                f"{self.iteration} nothing to do. Bind it to {self.iteration + 2} or more."
            )
        try:
            weights.require_fit(self._learner, agent.executor.initial_shapes)
        except SettingError as error:
            names = ", ".join(altering)
            raise SettingError(
                f"The changes to {names} need other weights or optimizer state than the parent's. "
                f"{error.message} Bind them in the parent too, at a value that does nothing there, "
                "or start a run from its weights with --init_from."
            ) from None
        if has_succeeded(self.rows, plan, tasks):
            raise SettingError(
                f"The parent has reached Runner.successful_score by iteration {self.iteration}, "
                "which leaves a fork nothing to do. Bind a higher one, or None."
            )
        self._learner = {}
        return {
            "parent": str(parent),
            "iteration": self.iteration,
            "agent_steps": self._agent_steps,
            "seed": whole_number(settings["Runner.seed"]),
            "changes": {name: list(changes[name]) for name in altering if name != "Runner.seed"},
            "parent_fork": self.description["fork"],
        }


def has_succeeded(rows: list[Tree], plan: Plan, tasks: Mapping[str, str]) -> bool:
    """Whether a run with these rows of metrics has reached `Runner.successful_score`."""
    history = History(tasks)
    for row in rows:
        history.append(row)
    return history.has_reached(plan.successful_score)


def require_forked_from(run: RunDirectory, parent: PathLike, iteration: int | None) -> None:
    """Refuses a run that is no fork at that iteration. Its parent may have moved, or be gone."""
    fork = run.description()["fork"]
    if not fork:
        raise SettingError(f"{run.root} holds a run that is no fork. Choose another --base_dir.")
    was, now = Path(fork["parent"]), RunDirectory.around(parent).root.resolve()
    if iteration not in (None, fork["iteration"]) or (was != now and was.exists()):
        raise SettingError(
            f"{run.root} holds a fork of {was} after iteration {fork['iteration']}. "
            "Choose another --base_dir."
        )
