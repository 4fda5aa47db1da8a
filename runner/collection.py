"""Plays an agent that does not learn, and keeps every step as a dataset."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from agents import seeds
from agents.agent import BaseAgent
from agents.stores.host_replay import HostReplay, columns
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.errors import SettingError
from runner.envs.factory import EnvFactory
from runner.output import console
from runner.runs import migrate
from runner.runs.dataset import COLLECTION_STATE_FILE, DESCRIPTION_FILE
from runner.runs.writing import writing_to
from runner.training.loop import Loop
from runner.training.signals import StopSignals
from runner.training.stop_rules import ExactTrainingSteps

_CAP = "max_steps_per_episode"
_BUFFER_ROWS = 100_000
_CHUNK_STEPS = 64  # Far fewer than an environment has rows in the buffer.
_SECONDS_BETWEEN_SAVES = 120


class Collection:
    """Collects a dataset in `folder`.

    `origin` describes the weights and the policy that play. It goes in dataset.json, and a resume
    must have the same. `cap` is the most steps in an episode.
    """

    def __init__(
        self,
        folder: Path,
        agent: BaseAgent,
        envs: EnvFactory,
        num_envs: int,
        cap: int,
        origin: Tree,
    ) -> None:
        self._folder, self._agent, self._envs, self._cap = folder, agent, envs, cap
        protocol = envs.describe() | {_CAP: cap}
        self._description: Tree = origin | {"num_envs": num_envs, "protocol": protocol}
        self._archive = archive.ReplayArchive(
            folder / "replay",
            keep=True,
            game=lambda: envs.name,
            task=lambda: envs.task,
            clips_rewards=bool(agent.clip_rewards),
        )
        step = agent.executor.programs.example_step
        self._replay = ReplayBuffer(
            **columns(agent.spaces.frame, step._replace(extras=())),
            stack_size=agent.stack_size or 1,
            replay_capacity=max(_BUFFER_ROWS, 1_000 * num_envs),
            batch_size=1,
            num_streams=num_envs,
            compress=True,
            seed=0,
        )
        self._record = HostReplay(self._replay, step).add

    def collect(self, steps: int) -> ExactTrainingSteps:
        """Plays until the dataset has `steps` steps. Returns their count and the returns."""
        self._require_own_folder()
        env = self._envs.vector(self._description["num_envs"])
        with StopSignals() as signals, writing_to(self._folder), contextlib.closing(env):
            self._require_own_folder()  # Another process may have got here first.
            storage.save_json(self._folder / DESCRIPTION_FILE, self._description)
            env.seed(seeds.derive(self._agent.seed, seeds.Stream.COLLECTION))
            loop = Loop(
                env,
                self._agent,
                self._cap,
                chunk_steps=_CHUNK_STEPS,
                learns=False,
                recorder=self._record,
            )
            rule = dataclasses.replace(self._resume(loop), budget=steps)

            def status() -> tuple[float, str]:
                recent = f", return {np.mean(rule.returns[-20:]):.1f}" if rule.returns else ""
                return rule.steps / steps, f"{rule.steps:,}/{steps:,} steps{recent}"

            signals.defer()
            saved_at = time.monotonic()
            with console.progress(status) as tick:
                for _ in loop.run(rule):
                    tick()
                    self._archive.keep_up_with(self._replay)
                    is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                    if (stops := signals.received) or is_due or rule.finished:
                        self._save(loop, rule)
                        saved_at = time.monotonic()
                    if stops:
                        console.say(f"Saved at step {rule.steps:,}. Run the same command to go on.")
                        signals.stop()
        return rule

    def _require_own_folder(self) -> None:
        if not (path := self._folder / DESCRIPTION_FILE).exists():
            # A stopped collection may have left only its lock and a half-written file.
            if self._folder.is_dir() and any(self._folder.glob("[!.]*")):
                raise SettingError(f"{self._folder} holds other files. Choose another --out.")
            return
        with storage.loaded_json(path) as saved:
            protocol = saved["protocol"]  # A cap above the environment's own limit has no effect.
            protocol[_CAP] = self._envs.episode_cap(protocol[_CAP])
            changes = [
                f"  {name}: was {saved.get(name)}, is now {value}"
                for name, value in self._description.items()
                if saved.get(name) != value and name != "run"  # The weights' hash identifies it.
            ]
        if changes:
            lines = [f"{self._folder} holds another dataset:", *changes, "Choose another --out."]
            raise SettingError("\n".join(lines))

    def _save(self, loop: Loop, rule: ExactTrainingSteps) -> None:
        state: Tree = {
            "replay": self._archive.save(self._replay),
            "actor": self._agent.evaluator.save(),
            "games": loop.state(),
            "rule": dataclasses.asdict(rule),
        }
        storage.save_tree(self._folder / COLLECTION_STATE_FILE, state)
        self._archive.prune(archive.files_named(state["replay"]))

    def _resume(self, loop: Loop) -> ExactTrainingSteps:
        if not (self._folder / COLLECTION_STATE_FILE).exists():
            return ExactTrainingSteps(0)
        state = storage.load_tree(self._folder / COLLECTION_STATE_FILE)
        state = migrate.upgraded_collection(state, self._agent)
        self._archive.restore(self._replay, state["replay"])
        self._agent.evaluator.load(state["actor"])
        if not loop.restore(state["games"]):
            raise SettingError(
                f"{self._envs.name} did not repeat its saved games, so {self._folder} cannot go "
                "on. What it holds is whole. Collect the rest with another --seed and --out."
            )
        console.say(f"Resuming at step {state['rule']['steps']:,}.")
        return ExactTrainingSteps(**state["rule"])
