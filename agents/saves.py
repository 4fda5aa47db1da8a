"""An agent's save: the executor's state, the evaluator's and the replay's rows, as one tree."""

import importlib
from pathlib import Path
from typing import Protocol

import numpy as np

from agents import seeds
from agents.core import weights
from agents.core.evaluator import Evaluator
from agents.core.executor import Executor
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import archive, storage
from replay.disk.archive import ReplayArchive
from replay.disk.storage import Tree
from replay.errors import SettingError
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer

_SAVE_FILE = "agent.safetensors"
_REPLAY_FOLDER = "agent_replay"  # Not "replay": saving into a run must leave the run's alone.


class Saved(Protocol):
    """What saving needs of a `BaseAgent`."""

    seed: int
    num_envs: int

    @property
    def executor(self) -> Executor: ...

    @property
    def evaluator(self) -> Evaluator: ...

    def new_replay(self, num_envs: int) -> ReplayBuffer: ...

    def use_num_envs(self, num_envs: int) -> None: ...


def save(agent: Saved, directory: Path, *, with_replay: bool) -> None:
    segments = ReplayArchive(directory / _REPLAY_FOLDER)
    saved = state(agent, segments if with_replay else None)
    storage.save_tree(directory / _SAVE_FILE, saved, storage.NEWEST_FORMAT)
    segments.prune(archive.files_named(saved["replay"]) if with_replay else ())


def load(agent: Saved, directory: Path, *, with_replay: bool) -> None:
    segments = ReplayArchive(directory / _REPLAY_FOLDER) if with_replay else None
    saved = storage.load_tree(directory / _SAVE_FILE)
    if storage.read_header(directory / _SAVE_FILE)["format_version"] < storage.NEWEST_FORMAT:
        # Only that module knows the earlier formats. It lies above `agents`, so it comes late.
        saved = importlib.import_module("runner.runs.migrate").agent_state(saved, agent, segments)
    load_state(agent, saved, segments)


def state(agent: Saved, segments: ReplayArchive | None) -> Tree:
    """Writes the replay's new rows to `segments`, and returns everything else."""
    executor = agent.executor
    return executor.save() | {
        "num_envs": agent.num_envs,
        "replay_layout": _layout(executor.replay),
        "replay": segments.save(executor.replay) if segments else None,
        "evaluation_actor": agent.evaluator.save(),
    }


def load_state(
    agent: Saved, saved: Tree, segments: ReplayArchive | None, *, skip_damage: bool = False
) -> None:
    """The inverse of `state`. If a file is damaged or does not fit, nothing changes."""
    replay = restored_replay(agent, saved, segments, skip_damage=skip_damage)
    weights.require_fit(saved["learner"], agent.executor.initial_shapes)
    agent.use_num_envs(saved["num_envs"])
    # After damage, the rows that the store's saved state speaks of may be gone.
    agent.executor.load(saved | ({"store": {}} if skip_damage else {}), replay)
    agent.evaluator.load(saved["evaluation_actor"])


def restored_replay(
    agent: Saved, saved: Tree, segments: ReplayArchive | None, *, skip_damage: bool = False
) -> ReplayBuffer:
    """A new replay with the rows that a save names, or an empty one."""
    replay = agent.new_replay(saved["num_envs"])
    if segments and saved["replay"]:
        if saved["replay_layout"] != _layout(replay):
            raise SettingError(
                f"The saved replay has {saved['replay_layout']}, and this agent's has "
                f"{_layout(replay)}. Bind the same, or load with with_replay=False."
            )
        segments.restore(replay, saved["replay"], skip_damage=skip_damage)
    return replay


def inherited(agent: Saved, saved: Tree, *, reseed: bool) -> Tree:
    """A parent's save, for a fork to load. With `reseed` the fork keeps its own random streams."""
    buffer = with_all_priorities(saved["replay"]["buffer"])
    keys = {}
    if reseed:
        rng = np.random.default_rng(seeds.derive(agent.seed, seeds.Stream.REPLAY))
        buffer["rng"] = rng.bit_generator.state
        keys = {
            "learner": agent.executor.state.learner.key,
            "training_actor": agent.executor.state.actor.key,
            "evaluation_actor": agent.evaluator.actor.key,
        }
    parts = {name: saved[name] | {"key": np.array(key)} for name, key in keys.items()}
    return saved | parts | {"replay": saved["replay"] | {"buffer": buffer}}


def with_all_priorities(buffer: Tree) -> Tree:
    """A copy of a replay's saved state, in which any row that has no priority gets the largest.

    Under a shorter horizon, or with short returns, more rows start a transition than it has.
    """
    if "priorities" not in buffer:
        return dict(buffer)
    known = buffer["priorities"]
    return buffer | {"priorities": np.where(known > 0, known, buffer["max_priority"])}


def _layout(replay: ReplayBuffer) -> Tree:
    scheme = "prioritized" if isinstance(replay, PrioritizedReplayBuffer) else "uniform"
    return {"replay_capacity": replay.replay_capacity, "replay_scheme": scheme}
