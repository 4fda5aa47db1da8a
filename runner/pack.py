"""Several seeds of one run, trained at once in one process.

They share the traced and compiled programs. Each has a thread, so one's emulators and Python run
while the device works for another, and a seed computes just what it would alone. In a batch, the
threads meet for each chunk, which the device then plays for all of them at once.
"""

import contextvars
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

from agents.backend import sharing
from agents.backend.seed_batch import Lane, SeedBatch
from replay.disk.storage import PathLike
from replay.errors import SettingError, UserError
from runner.config import allowed_changes, bindings, flag_bindings
from runner.output import console
from runner.run_experiment import Runner, create_runner
from runner.runs.run_directory import RunDirectory, seed_folder
from runner.training.signals import StopSignals
from runner.training.start import batching, replay_location

_JOIN_SECONDS = 0.1  # Python handles a signal only while the main thread runs.


class Pack:
    """The runs `base_dir/seed_<n>` of the configuration that gin has. Creating it writes nothing.

    `create` makes the run of a directory and a seed, in place of `create_runner`.
    """

    def __init__(
        self,
        base_dir: PathLike,
        seeds: Sequence[int],
        create: Callable[[Path, int], Runner] | None = None,
    ) -> None:
        if not seeds or len(set(seeds)) < len(seeds):
            raise SettingError(f"The seeds are {list(seeds)}, and must be one or more that differ.")
        self.root, self.runners = Path(base_dir).expanduser(), list[Runner]()
        if (self.root / "run.json").exists():
            raise SettingError(
                f"{self.root} is one run, and a pack's runs go in {self.root}/seed_<n>. "
                "Choose another --base_dir."
            )
        self._refused: dict[int, UserError] = {}
        self.failures: dict[int, BaseException] = {}  # By seed, in the last `run_experiment`.
        with bindings.temporary(), sharing.among_seeds() as shared, console.once_each():
            for seed in seeds:
                try:
                    self.runners.append((create or _create)(self.root / seed_folder(seed), seed))
                # The seed's directory or its parent run may be at fault.
                except UserError as error:
                    self._refused[seed] = error
                    # No other seed has been built to show that the settings are sound.
                    if not self.runners:
                        shared.clear()
                    continue
                if len(self.runners) == 1:
                    self._plan_batch(seeds)
                    self._require_room(len(self._lanes or seeds))
                _require_same_settings(self.runners[0], self.runners[-1])
        if not self.runners:
            raise self._refused[seeds[0]]
        for runner in self.runners:
            # Emulators that step inside a program hold a GPU's one stream, and so all the seeds.
            if len(seeds) > 1 and runner.is_atari and jax.default_backend() != "cpu":
                runner.plan = dataclasses.replace(runner.plan, chunk_steps=0)

    def _plan_batch(self, seeds: Sequence[int]) -> None:
        """Settles the seed in each lane of the batch, or no lanes if the seeds are no batch."""
        first, self._lanes = self.runners[0], list[int]()
        if first.batches_seeds:
            runs = [RunDirectory(self.root / seed_folder(seed)) for seed in seeds]
            if first.fork:  # Forks go on as their parents.
                runs = [run if run.run_json.exists() else first.fork.parent for run in runs]
            lanes = batching.lanes(seeds, runs, is_bound=first.batch_seeds is not None)
            self._lanes = lanes if len(lanes) > 1 else []
        elif first.batch_seeds:
            console.warn(f"Runner.batch_seeds has no effect: {first.batch_obstacle}.")
        self._needs = first.needs_in_pack if self._lanes else first.needs

    def preview(self) -> str:
        """The resolved config, and the memory and disk that the pack is expected to need."""
        self._raise_any(self._refused)
        seeds = ", ".join(str(runner.seed) for runner in self.runners)
        lines = [
            f"# Directory: {self.root}",
            f"# Seeds: {seeds}{', in one batch' * bool(self._lanes)}",
        ]
        return "\n".join(
            [
                self.runners[0].settings_text(),
                *lines,
                self._needs.text(len(self._lanes or self.runners)),
            ]
        )

    @console.surviving_closed_streams()
    def run_experiment(self) -> None:
        """Trains every seed. One that fails stops alone, and its error is raised at the end."""
        if not replay_location.reserve(self._needs.device, len(self._lanes or self.runners)):
            raise SettingError(
                "Other processes hold the device's memory that these seeds need. Wait for them, "
                "or train fewer seeds at once."
            )
        failures = self.failures = {}
        batch = SeedBatch(self._lanes, [r.seed for r in self.runners]) if self._lanes else None

        def fail(seed: int, error: BaseException) -> None:
            failures[seed] = error
            if isinstance(error, Exception):
                console.say(f"Seed {seed}: It has stopped: {_wording(error)}")

        def train(runner: Runner) -> None:
            lane = Lane(batch, batch.seeds.index(runner.seed)) if batch else None
            try:
                with console.labelled(f"Seed {runner.seed}"):
                    runner.train(signals, lane)
            except BaseException as error:
                fail(runner.seed, error)
            finally:
                if lane:
                    lane.batch.leave(lane.index)
                    runner.agent.executor.lane = None

        for seed, refusal in self._refused.items():
            fail(seed, refusal)
        with StopSignals() as signals, self.runners[0].bindings.in_force(), console.one_display():
            signals.defer()
            threads = [
                threading.Thread(
                    target=contextvars.copy_context().run, args=(train, r), daemon=True
                )
                for r in self.runners
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_JOIN_SECONDS)
        self._raise_any(dict(sorted(failures.items())))

    def _raise_any(self, failures: Mapping[int, BaseException]) -> None:
        for error in failures.values():
            if not isinstance(error, UserError):  # It came from a signal, or needs its traceback.
                raise error
        if failures:
            seeds = console.counted(len(self.runners) + len(self._refused), "seed")
            lines = (f"  Seed {seed}: {_wording(error)}" for seed, error in failures.items())
            raise UserError("\n".join([f"{len(failures)} of {seeds} did not finish.", *lines]))

    def _require_room(self, count: int) -> None:
        memory, device = replay_location.limits()
        if count > (fit := max(self._needs.seeds_within(memory, device), 1)):
            on_device = f", and {console.size(device)} on the device" if device else ""
            raise SettingError(
                f"{count} seeds do not fit in {console.size(memory)} of memory{on_device}, and "
                f"{fit} would. Train fewer at once, or lower ReplayBuffer.replay_capacity.\n"
                + "A batch needs more than Runner.batch_seeds = False does.\n" * bool(self._lanes)
                + self._needs.text(count)
            )


def _create(base_dir: Path, seed: int) -> Runner:
    flag_bindings.bind_seed(seed)
    return create_runner(base_dir)


def _require_same_settings(first: Runner, other: Runner) -> None:
    """Refuses seeds whose stored settings differ, since seeds share compiled programs."""
    free = [
        "Runner.seed",
        *(name for name in allowed_changes.on_resume() if name.startswith("Runner.")),
    ]
    changes = other.config.changes_from(first.config.values)
    if lines := [f"  {n}: {a} and {b}" for n, (a, b) in changes.items() if n not in free]:
        problem = f"Seeds {first.seed} and {other.seed} cannot be in one pack. They differ in:"
        raise SettingError("\n".join([problem, *lines, "Train them apart."]))


def _wording(error: BaseException) -> str:
    return error.message if isinstance(error, UserError) else repr(error)
