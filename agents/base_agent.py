"""The base of every agent: its `definition.py`, at work in `running.py`, and here its saves."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from agents import seeds
from agents.definition import FROM_ENVIRONMENT
from agents.learning import format_1
from agents.running import RunningAgent
from agents.seeds import Stream
from replay.disk import archive, storage
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError

__all__ = ["FROM_ENVIRONMENT", "BaseAgent"]

_SAVE_FILE = "agent.safetensors"
_REPLAY_FOLDER = "agent_replay"  # Not "replay": saving into a run must leave the run's alone.


@dataclasses.dataclass(eq=False, kw_only=True)
class BaseAgent(RunningAgent):
    """`ReplayAgent` and `RolloutAgent` say when it learns. Their subclasses give the loss."""

    was_loaded = False  # By `load`, since a run last took it over.

    def save(self, directory: PathLike, *, with_replay: bool = True) -> None:
        """Writes all that shapes the agent's future into `directory`."""
        segments = archive.ReplayArchive(Path(directory, _REPLAY_FOLDER))
        state = self.state(segments if with_replay else None)
        storage.save_tree(Path(directory, _SAVE_FILE), state, format_version=2)
        segments.prune(archive.files_named(state["replay"]) if with_replay else ())

    def load(self, directory: PathLike, *, with_replay: bool = True) -> None:
        """Takes up what `save` wrote. Without the saved replay, it warms up a new one."""
        segments = archive.ReplayArchive(Path(directory, _REPLAY_FOLDER))
        self.load_state(
            storage.load_tree(Path(directory, _SAVE_FILE)), segments if with_replay else None
        )
        self.was_loaded = True

    def state(self, segments: archive.ReplayArchive | None) -> Tree:
        """Writes the replay's new rows to `segments`, and returns everything else."""
        # First, as it brings the replay's priorities up to date.
        training = self._driver.saved_state() if self._driver else self._saved_training
        return {
            "training_steps": self.training_steps,
            "num_envs": self.num_envs,
            "replay_layout": self._replay_layout(),
            "replay": segments.save(self.replay) if segments else None,
            "replay_start": self._replay_start,
            "exploration_start": self._exploration_start,
            "learner": self.learner.saved_state(),
            "trainer": training,
            "training_actor": self._training_actor.saved_state(),
            "evaluation_actor": self.evaluation_actor.saved_state(),
        }

    def load_state(
        self, state: Tree, segments: archive.ReplayArchive | None, *, skip_damage: bool = False
    ) -> None:
        """The inverse of `state`. If a file is damaged or does not fit, nothing changes."""
        replay = self._new_replay(state["num_envs"])
        if segments and state["replay"]:
            if state["replay_layout"] != self._replay_layout():
                raise SettingError(
                    f"The saved replay has {state['replay_layout']}, and this agent's has "
                    f"{self._replay_layout()}. Bind the same, or load with with_replay=False."
                )
            segments.restore(replay, state["replay"], skip_damage=skip_damage)
        self.learner.load_state(state["learner"])
        vars(self).update(replay=replay, num_envs=state["num_envs"])
        self._driver, self._steps = None, state["training_steps"]
        forward = functools.partial(self.inspect, self.learner.state.params)
        training = format_1.upgraded(state["trainer"], replay, forward, self.state_values)
        if skip_damage or replay.is_empty():  # The rows that these speak of may be gone.
            training = training | {"source": {}, "in_flight": None}
        self._saved_training = training
        # An empty replay is warmed up again.
        self._replay_start = self._steps if replay.is_empty() else state.get("replay_start", 0)
        self._exploration_start = state.get("exploration_start", 0)
        self._training_actor.load_state(state["training_actor"])
        self.evaluation_actor.load_state(state["evaluation_actor"])

    def inherited(self, state: Tree, *, reseed: bool) -> Tree:
        """Another agent's `state` for this one. With `reseed` it keeps its own random streams."""
        buffer = dict(state["replay"]["buffer"])
        if "priorities" in buffer:  # Under a shorter horizon, more rows start a transition.
            known = buffer["priorities"]
            buffer["priorities"] = np.where(known > 0, known, buffer["max_priority"])
        keys = {}
        if reseed:
            rng = np.random.default_rng(seeds.derive(self.seed, Stream.REPLAY))
            buffer["rng"] = rng.bit_generator.state
            keys = {
                "learner": self.learner.state.key,
                "training_actor": self._training_actor.state.key,
                "evaluation_actor": self.evaluation_actor.state.key,
            }
        parts = {name: state[name] | {"key": np.array(key)} for name, key in keys.items()}
        return state | parts | {"replay": state["replay"] | {"buffer": buffer}}

    def _replay_layout(self) -> Tree:
        return {
            "replay_capacity": self.replay_size.replay_capacity,
            "replay_scheme": getattr(self, "replay_scheme", "rollout"),
        }
