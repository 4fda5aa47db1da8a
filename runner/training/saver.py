"""What a run saves and when, and resuming from it."""

import time

from replay.disk import storage
from replay.disk.archive import ReplayArchive
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, SettingError
from runner.config.plan import Plan
from runner.envs.factory import STATISTICS
from runner.loading import saved_agent
from runner.output import console
from runner.runs import forks
from runner.runs.checkpoints import Checkpoints, has_save
from runner.runs.run_directory import RunDirectory
from runner.training import resources
from runner.training.iterations import Iterations, Parts


class Saver:
    def __init__(
        self, plan: Plan, directory: RunDirectory, parts: Parts, iterations: Iterations
    ) -> None:
        self._plan, self._directory, self._agent = plan, directory, parts.agent
        self._iterations, self._history = iterations, iterations.history
        self._normalises = bool(parts.curriculum.first.learned_statistics)
        self._dataset = parts.experience.checksums
        self._checkpoints = Checkpoints(directory)
        self._archive = ReplayArchive(
            directory.replay,
            keep=plan.keep_replay,
            game=lambda: iterations.game,
            task=lambda: iterations.task or None,
        )
        # Saves name their fork. One that names another is the parent's, from which this run starts.
        self._fork: Tree = directory.description().get("fork") or {}
        self._fork_name = "{parent}@{iteration}".format(**self._fork) if self._fork else None
        self._machine = resources.describe_machine()
        self._saved_at = time.monotonic()

    def resume_or_start(self) -> None:
        if self._fork and not has_save(self._directory):
            parent = RunDirectory.existing(self._fork["parent"])
            forks.start(self._directory, parent, self._fork["iteration"])
        state = self._load_newest()
        if state is None:
            self._iterations.training.start_from(self._initial_statistics())
            self._save_weights("init")
            self.save()
            return

        _require_same_dataset(state["dataset"], self._dataset, self._plan.replay_dir)
        for row in state["rows"]:
            self._history.append(row)
        if not self._iterations.finished:
            steps = self._agent.training_steps
            console.say(f"Resuming in iteration {len(self._history)}, at step {steps:,}.")
            if changes := resources.machine_changes(state["machine"], self._machine):
                console.warn(f"The run may differ from an unbroken one: {'; '.join(changes)}.")
            self._iterations.restore(state)
            if self._is_parents(state):
                is_new = "Runner.interventions" in self._fork["changes"]
                self._iterations.branch(reseed=self._is_reseeded(state), new_interventions=is_new)
        self._saved_at = time.monotonic()

    def _initial_statistics(self) -> Tree:
        """Weights from `--init_from` need the observations normalised as they were in that run."""
        source = self._plan.init_from and RunDirectory.around(self._plan.init_from)
        if not (self._normalises and source and source.run_json.exists()):
            return {}
        return saved_agent.read_weights(source, self._plan.init_iteration).get(STATISTICS) or {}

    def _is_parents(self, state: Tree) -> bool:
        return bool(self._fork) and state["fork"] != self._fork_name

    def _is_reseeded(self, state: Tree) -> bool:
        return self._is_parents(state) and self._fork["seed"] != self._plan.seed

    def write_replay(self) -> None:
        self._archive.write_new_rows(self._agent.replay)

    def between_steps(self) -> None:
        self._archive.keep_up_with(self._agent.replay)
        if time.monotonic() - self._saved_at >= self._plan.save_every_seconds:
            self.save()

    def after_iteration(self) -> None:
        iteration = len(self._history) - 1
        # Weights come first: if the save is never committed, the iteration writes them again.
        self._save_weights(iteration)
        self._history.keep_best_weights(self._directory)
        state, period = self._state(), self._plan.keep_state_every
        if period and not (iteration + 1) % period:
            forks.keep(self._directory, iteration, state)
        self._commit(state)
        if iteration % self._plan.keep_weights_every:
            storage.remove(self._directory.weights(iteration - 1))

    def save(self) -> None:
        self._commit(self._state())

    def _state(self) -> Tree:
        return {
            "agent": self._agent.state(self._archive),
            **self._iterations.state(),
            "rows": self._history.rows,
            "machine": self._machine,
            "dataset": self._dataset,
            "fork": self._fork_name,
        }

    def _commit(self, state: Tree) -> None:
        self._checkpoints.commit(state, self._archive)
        self._saved_at = time.monotonic()

    def _save_weights(self, name: int | str) -> None:
        position = {"iteration": len(self._history) - 1, "agent_steps": self._agent.training_steps}
        weights = self._agent.learner.playing_weights() | position
        if statistics := self._iterations.training.statistics():
            weights[STATISTICS] = statistics
        storage.save_tree(self._directory.weights(name), weights)

    def _load_newest(self) -> Tree | None:
        def adopt(state: Tree, skip_damage: bool = False) -> None:
            saved = state["agent"]
            if self._is_parents(state):
                saved = self._agent.inherited(saved, reseed=self._is_reseeded(state))
            self._agent.load_state(saved, self._archive, skip_damage=skip_damage)

        try:
            return self._checkpoints.load_newest(adopt)
        except DamagedFileError:
            if not self._plan.skip_damaged_replay:
                raise
        return self._checkpoints.load_newest(lambda state: adopt(state, skip_damage=True))


def _require_same_dataset(then: Tree | None, now: Tree | None, path: str | None) -> None:
    """Takes the checksums of the shards by number, or None for an online run."""
    if then == now:
        return
    if then is None or now is None:
        was = "online. Leave out" if then is None else "offline. Give"
        raise SettingError(
            f"This run was trained {was} --replay_dir, or choose another --base_dir."
        )
    changed = sorted({number for number, _ in then.items() ^ now.items()}, key=int)
    which = f"shards {', '.join(changed[:10])} are" if changed[1:] else f"shard {changed[0]} is"
    raise SettingError(
        f"The dataset in {path} has changed since the run started: {which} new, gone or "
        "different. Restore it, or choose another --base_dir."
    )
