"""An actor, a replay buffer and the learner, joined into an agent."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import numpy.typing as npt
import optax
from flax import linen as nn

from agents import replay_source, seeds, xla
from agents.actor import Actor
from agents.exploration import linearly_decaying_epsilon
from agents.learner import Learner
from agents.networks import NatureNetwork
from agents.optimizers import create_optimizer
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.seeds import Stream
from agents.settings import Count, Fraction, PositiveCount
from agents.trainer import Trainer
from replay import archive, storage
from replay.circular_replay_buffer import ReplayBuffer, require_capacity
from replay.errors import SettingError
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from replay.storage import PathLike, Tree

FROM_ENVIRONMENT = ("num_actions", "observation_shape", "observation_dtype", "num_envs", "seed")
_SAVE_FILE = "agent.safetensors"
_REPLAY_FOLDER = "agent_replay"  # Not "replay": saving into a run must leave the run's alone.


@dataclasses.dataclass(eq=False, kw_only=True)
class ReplayAgent(abc.ABC):
    """A subclass says what the network's outputs mean, and gives the loss.

    Periods count agent steps over all environments.
    """

    num_actions: int
    observation_shape: tuple[int, ...] = (84, 84, 1)
    observation_dtype: npt.DTypeLike = np.uint8
    num_envs: int = 1
    seed: int = 0

    network: Callable[..., nn.Module] = NatureNetwork
    optimizer: Callable[[], optax.GradientTransformation] = create_optimizer
    stack_size: PositiveCount | None = None  # 4 for one-channel images, else 1.
    gamma: Fraction = 0.99
    update_horizon: PositiveCount = 1
    min_replay_history: Count = 20_000
    update_period: PositiveCount = 4
    target_update_period: PositiveCount = 8_000
    epsilon_fn: Callable[[int, int, int, float], float] = linearly_decaying_epsilon
    epsilon_train: Fraction = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Count = 250_000
    replay_scheme: Literal["uniform", "prioritized"] = "uniform"
    clip_rewards: bool = True

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the network's outputs for one state."""

    @abc.abstractmethod
    def q_values(self, outputs: jax.Array) -> jax.Array:
        """From outputs [B, *output_shape] to action values [B, num_actions]."""

    @abc.abstractmethod
    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        """See `agents.protocols.Loss`."""

    def __post_init__(self) -> None:
        is_grayscale = len(self.observation_shape) == 3 and self.observation_shape[-1] == 1
        self.frame_shape = self.observation_shape[:-1] if is_grayscale else self.observation_shape
        self.stack_size = self._stack_size = self.stack_size or (4 if is_grayscale else 1)
        self.eval_mode = False
        self.training_steps = 0

        self.replay_size = replay_source.replay_size()
        require_capacity(
            self.replay_size.replay_capacity, self._stack_size, self.update_horizon, self.num_envs
        )
        is_prioritized = self.replay_scheme == "prioritized"
        self._priority_rule = replay_source.priority_rule() if is_prioritized else None

        self.learner = Learner(
            self.network(output_shape=self.output_shape),
            self.loss,
            self.optimizer(),
            np.zeros((1, *self.state_shape), self.observation_dtype),
            seeds.derive(self.seed, Stream.LEARNER),
        )
        self._trainer = Trainer(
            self.learner,
            discount=self.gamma**self.update_horizon,
            warmup_steps=self.min_replay_history,
            update_period=self.update_period,
            target_update_period=self.target_update_period,
        )
        self._greedy = xla.jit(
            lambda *args: self.q_values(self.learner.apply(*args).outputs).argmax(-1)
        )
        # Evaluation has its own actor, so that it leaves no trace in training.
        self._training_actor, self._evaluation_actor = (
            Actor(
                self.num_actions, self._stack_size, self._greedy_actions, seeds.derive(self.seed, s)
            )
            for s in (Stream.TRAINING_ACTOR, Stream.EVALUATION_ACTOR)
        )

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (*self.frame_shape, self._stack_size)

    @property
    def updates(self) -> int:
        return self._trainer.updates

    @functools.cached_property
    def replay(self) -> ReplayBuffer:
        """Made on first use, so that evaluation and analysis do not pay for it."""
        return self._new_replay(self.num_envs)

    def _new_replay(self, num_streams: int) -> ReplayBuffer:
        create: Callable[..., ReplayBuffer] = ReplayBuffer
        if self._priority_rule:
            create = functools.partial(PrioritizedReplayBuffer, priority_rule=self._priority_rule)
        return create(
            self.frame_shape,
            self._stack_size,
            *self.replay_size,
            self.update_horizon,
            self.gamma,
            observation_dtype=self.observation_dtype,
            num_streams=num_streams,
            compress=True,
            seed=seeds.derive(self.seed, Stream.REPLAY),
        )

    # Acting and learning.

    def batch_act(self, observations: Sequence[Any]) -> np.ndarray:
        """From observations [N, *observation_shape] to actions [N]."""
        frames = self._frames(observations)
        if self.eval_mode:
            return self._evaluation_actor.act(frames, self.epsilon_eval)

        self._fit_replay_to(len(frames))
        actor = self._training_actor
        if not self.replay.is_empty():
            for stream in actor.interrupted(frames):  # No transition may span a restart.
                self.replay.truncate(actor.latest_frames[stream], stream=stream)
        epsilon = self.epsilon_fn(
            self.epsilon_decay_period,
            self.training_steps,
            self.min_replay_history,
            self.epsilon_train,
        )
        self._acted_on = frames, actor.act(frames, epsilon)
        return self._acted_on[1].copy()

    def batch_observe(
        self, observations: Sequence[Any], rewards: npt.ArrayLike, dones: Any, resets: Any
    ) -> None:
        """Stores what the last actions led to, and makes the updates that are due."""
        frames, ended = self._frames(observations), np.logical_or(dones, resets)
        if self.eval_mode:
            self._evaluation_actor.observe(frames, ended)
            return

        self._training_actor.observe(frames, ended)
        rewards = np.clip(rewards, -1, 1) if self.clip_rewards else np.asarray(rewards)
        for stream, record in enumerate(zip(*self._acted_on, rewards, dones, strict=True)):
            final_observation = frames[stream] if resets[stream] else None
            self.replay.add(*record, final_observation=final_observation, stream=stream)
        self.training_steps += len(frames)
        self._trainer.catch_up(self.replay, self.training_steps)

    def take_metrics(self) -> dict[str, float]:
        """The mean loss, and the loss's other scalars, since the last call."""
        return self._trainer.take_metrics(self.replay)

    def _frames(self, observations: Sequence[Any]) -> np.ndarray:
        # A copy, because an environment may write its next observation over this one.
        frames = np.array(observations, self.observation_dtype, order="C")
        return frames.reshape(len(observations), *self.frame_shape)

    def _greedy_actions(self, states: np.ndarray) -> np.ndarray:
        return np.asarray(self._greedy(self.learner.state.params, states))

    def _fit_replay_to(self, num_envs: int) -> None:
        if num_envs == self.num_envs:
            return
        if not self.replay.is_empty():
            raise SettingError(
                f"This agent's replay holds {self.num_envs} environment(s), "
                f"so it cannot go on training with {num_envs}."
            )
        self.replay, self.num_envs = self._new_replay(num_envs), num_envs

    # Saving.

    def save(self, directory: PathLike, *, with_replay: bool = True) -> None:
        """Writes all that shapes the agent's future into `directory`."""
        segments = archive.ReplayArchive(Path(directory, _REPLAY_FOLDER))
        state = self.state(segments if with_replay else None)
        storage.save_tree(Path(directory, _SAVE_FILE), state)
        segments.prune(archive.files_named(state["replay"]) if with_replay else ())

    def load(self, directory: PathLike, *, with_replay: bool = True) -> None:
        """Takes up what `save` wrote. Without the saved replay, the agent's own is emptied."""
        segments = archive.ReplayArchive(Path(directory, _REPLAY_FOLDER))
        self.load_state(
            storage.load_tree(Path(directory, _SAVE_FILE)), segments if with_replay else None
        )

    def state(self, segments: archive.ReplayArchive | None) -> Tree:
        """Writes the replay's new rows to `segments`, and returns everything else."""
        return {
            "training_steps": self.training_steps,
            "num_envs": self.num_envs,
            "replay_layout": self._replay_layout(),
            "replay": segments.save(self.replay) if segments else None,
            "learner": self.learner.saved_state(),
            "trainer": self._trainer.state(),
            "training_actor": self._training_actor.state(),
            "evaluation_actor": self._evaluation_actor.state(),
        }

    def load_state(self, state: Tree, segments: archive.ReplayArchive | None) -> None:
        """The inverse of `state`. If a file is damaged or does not fit, nothing changes."""
        replay = self._new_replay(state["num_envs"])
        if segments and state["replay"]:
            if state["replay_layout"] != self._replay_layout():
                raise SettingError(
                    f"The saved replay has {state['replay_layout']}, and this agent's has "
                    f"{self._replay_layout()}. Bind the same, or load with with_replay=False."
                )
            segments.restore(replay, state["replay"])
        self.learner.load_state(state["learner"])
        self.replay, self.num_envs = replay, state["num_envs"]
        self.training_steps = state["training_steps"]
        self._trainer.load_state(state["trainer"], with_replay=not replay.is_empty())
        self._training_actor.load_state(state["training_actor"])
        self._evaluation_actor.load_state(state["evaluation_actor"])

    def _replay_layout(self) -> Tree:
        return {
            "replay_capacity": self.replay_size.replay_capacity,
            "replay_scheme": self.replay_scheme,
        }
