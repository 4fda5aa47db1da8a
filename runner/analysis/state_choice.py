"""The choice of an analysis's states: from a file, random, of an earlier call, or from replay."""

import contextlib
import dataclasses
from pathlib import Path

from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError, SettingError
from runner.analysis import states
from runner.analysis.results import saved_states_files
from runner.analysis.saved_run import SavedRun, training_id
from runner.analysis.states import States
from runner.envs.game_names import find_game
from runner.output import console
from runner.runs import metrics, replay_folder
from runner.runs.run_directory import RunDirectory

DEFAULT_COUNT = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateChoice:
    count: int | None = None  # If None, the default, or as many as there are.
    file: Path | None = None
    random: bool = False
    replay_dir: Path | None = None
    run_number: str | None = None
    num_buffers: int = 20
    replay_capacity: int = 50_000
    seed: int = 0

    def source(self, run: SavedRun) -> Tree:
        """The origin of the states. Calls with the same source share them."""
        if self.file:
            return {"states": str(self.file.resolve())}
        if self.random:
            return {"debug_mode": True, "seed": self.seed}
        return self._replay_id() | {
            "replay_dir": self.replay_dir and str(self.replay_dir.resolve()),
            "game": run.game,
            "run_number": self.run_number,
            "num_buffers": self.num_buffers,
            "replay_capacity": self.replay_capacity,
            "seed": self.seed,
        }

    def _replay_id(self) -> Tree:
        """Another run may since have taken the folder that --replay_dir names."""
        for folder in (self.replay_dir, self.replay_dir.parent) if self.replay_dir else ():
            if (path := RunDirectory(folder).metrics).exists():
                with contextlib.suppress(DamagedFileError):
                    return {"replay_id": training_id(metrics.read(path))}
        return {}

    def states(self, folder: Path, run: SavedRun, *, residual: bool) -> States:
        """The states for `run`, whose earlier results are in `folder`."""
        if self.file:
            return self._sized(self._load(self.file, run))
        # A live run's replay moves on, so the states of an earlier call are taken up again.
        sizes = [self.count] if self.count else range(DEFAULT_COUNT + 1)
        for path in saved_states_files(
            folder, sizes, self.source(run), run.training_id(), residual=residual
        ):
            try:
                return self._sized(self._load(path, run))
            except (DamagedFileError, MissingFileError) as error:
                console.warn(f"{error.message} It is not used.")
        if self.random:
            return states.random_states(run.agent, self.count or DEFAULT_COUNT, self.seed)
        return self._sized(self._sample(run))

    def _load(self, path: Path, run: SavedRun) -> States:
        loaded = states.load(path)
        loaded.require_fit(run.agent, run.game, path)
        run.warn_if_other_game(find_game(loaded.game), path)
        return loaded

    def _sample(self, run: SavedRun) -> States:
        trained_on = None if self.replay_dir else run.dataset_run
        run_number = self.run_number or trained_on or run.root.resolve().name.rsplit("_", 1)[-1]
        # Branches differ by chance on states of their own, even where their weights are the same.
        source = self.replay_dir or run.dataset or run.oldest_ancestor()
        if run.fork and source == run.root and not self.replay_dir:
            console.warn(
                f"The parent of {run.root} is gone or played other games, so the fork is measured "
                "on states of its own. --states puts several runs on the same."
            )
        choice = replay_folder.choose(source, run.game, run_number)
        if self.run_number not in (None, choice.folder.resolve().parent.name):
            console.warn(
                "--run_number has no effect: --replay_dir is not a dataset of several runs."
            )
        console.say(f"Drawing states from {choice.folder}")
        return states.sample(
            choice,
            run,
            count=self.count or DEFAULT_COUNT,
            num_buffers=self.num_buffers,
            replay_capacity=self.replay_capacity,
            seed=self.seed,
        )

    def _sized(self, available: States) -> States:
        if self.count is None:
            if len(available) != DEFAULT_COUNT:
                console.say(
                    f"Using {len(available):,} states. --batch_size asks for another number."
                )
            return available
        if len(available) < self.count:
            raise SettingError(
                f"--batch_size is {self.count:,}, and there are only {len(available):,} states. "
                "Lower it, or read more with --num_buffers and --replay_capacity."
            )
        return available.first(self.count)
