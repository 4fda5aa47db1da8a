"""What a fork may change of its parent, and what its run.json says of where it came from."""

import ast
import fnmatch
from pathlib import Path

from agents.base_agent import BaseAgent
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError
from runner.config.resolved_config import ResolvedConfig, whole_number
from runner.runs import forks
from runner.runs.history import History
from runner.runs.run_directory import CHANGEABLE, RunDirectory

# The saved state is built on these, or means something else under other values.
_FIXED = (
    *("*Network.*", "*.network", "*.stack_size", "*.num_atoms", "*.vmin", "*.vmax"),
    *("*.replay_scheme", "*.rollout_length", "create_agent.*", "create_optimizer.name"),
    *("create_*_environment.*", "Runner.create_environment_fn", "ReplayBuffer.replay_capacity"),
    *("Runner.num_envs", "Runner.training_steps", "Runner.init_*", "Runner.fresh_head"),
)
_FREE = ("*Network.dropout", "*Network.compute_dtype")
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
        self._history = History()
        for row in state["rows"]:
            self._history.append(row)
        self.iteration: int = len(state["rows"]) - 1
        self._agent_steps, self._learner = (
            state["agent"]["training_steps"],
            state["agent"]["learner"],
        )

    def describe(self, root: Path, config: ResolvedConfig, agent: BaseAgent) -> Tree:
        """The fork's entry in run.json. It refuses what cannot apply."""
        parent = self.parent.root.resolve()
        if root.resolve().is_relative_to(parent):
            raise SettingError(f"A fork never writes to {parent}. Choose a --base_dir outside it.")
        settings = self.description["settings"]
        changes = config.changes_from(settings)
        refused = [
            f"  {name}: was {then}, is now {now}"
            for name, (then, now) in changes.items()
            if (_is_among(name, _FIXED) and not _is_among(name, _FREE))
            or (name == "Runner.replay_dir" and "None" in (then, now))  # A dataset may only move.
        ]
        if refused:
            raise SettingError(
                "\n".join([f"A fork of {parent} cannot change:", *refused, _POSSIBLE])
            )
        if (wanted := whole_number(config.values["Runner.num_iterations"])) <= self.iteration + 1:
            raise SettingError(
                f"Runner.num_iterations is {wanted}, which leaves a fork after iteration "
                f"{self.iteration} nothing to do. Bind it to {self.iteration + 2} or more."
            )
        try:
            agent.learner.require_fit(self._learner)
        except SettingError as error:
            names = ", ".join(name for name in changes if name not in CHANGEABLE)
            raise SettingError(
                f"The changes to {names} need other weights or optimizer state than the parent's. "
                f"{error.message} Bind them in the parent too, at a value that does nothing there, "
                "or start a run from its weights with --init_from."
            ) from None
        if self._history.has_reached(ast.literal_eval(config.values["Runner.successful_score"])):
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
            "changes": {
                name: list(change)
                for name, change in changes.items()
                if name not in (*CHANGEABLE, "Runner.seed")
            },
        }


def require_forked_from(run: RunDirectory, parent: PathLike, iteration: int | None) -> None:
    """Refuses a run that is no fork at that iteration. Its parent may have moved, or be gone."""
    fork = run.description().get("fork")
    if not fork:
        raise SettingError(f"{run.root} holds a run that is no fork. Choose another --base_dir.")
    was, now = Path(fork["parent"]), RunDirectory.around(parent).root.resolve()
    if iteration not in (None, fork["iteration"]) or (was != now and was.exists()):
        raise SettingError(
            f"{run.root} holds a fork of {was} after iteration {fork['iteration']}. "
            "Choose another --base_dir."
        )


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
