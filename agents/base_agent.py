"""An actor, a store of frames, a trainer and the learner, joined into an agent."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
import numpy.typing as npt
import optax
from flax import linen as nn

from agents import seeds
from agents.acting.actor import Actor
from agents.acting.exploration import linearly_decaying_epsilon
from agents.backend import xla
from agents.backend.stopwatch import Stopwatch
from agents.config.settings import Count, Fraction, PositiveCount, check_fields
from agents.learning import contract
from agents.learning.learner import Learner
from agents.learning.optimizers import create_optimizer
from agents.learning.trainer import Trainer
from agents.networks.base import for_observations
from agents.networks.nature import NatureNetwork
from agents.protocols import BoundNetwork, LossOutput, NetworkOutput, Transitions
from agents.seeds import Stream
from agents.sources import replay_source
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import archive, storage
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer

FROM_ENVIRONMENT: tuple[str, ...]
FROM_ENVIRONMENT = ("num_actions", "observation_shape", "observation_dtype", "num_envs", "seed")
FROM_ENVIRONMENT += ("pixel_range", "channels_first")
_SAVE_FILE = "agent.safetensors"
_REPLAY_FOLDER = "agent_replay"  # Not "replay": saving into a run must leave the run's alone.
_FIXED_KEY: Any = np.zeros(2, np.uint32)


@dataclasses.dataclass(eq=False, kw_only=True)
class BaseAgent(abc.ABC):
    """`ReplayAgent` and `RolloutAgent` say when it learns. Their subclasses give the loss.

    Periods count agent steps over all environments.
    """

    num_actions: int
    observation_shape: tuple[int, ...] = (84, 84, 1)
    observation_dtype: npt.DTypeLike = np.uint8
    pixel_range: Sequence[float] | None = None  # (low, high), where the dtype does not imply it.
    channels_first: bool | None = None  # Where the shape does not imply it.
    num_envs: int = 1
    seed: int = 0

    network: Callable[..., nn.Module] = NatureNetwork  # A flax module.
    # Returns an optax one.
    optimizer: Callable[[], optax.GradientTransformation] = create_optimizer
    stack_size: PositiveCount | None = None  # 4 for one-channel images, else 1.
    gamma: Fraction = 0.99  # The discount.
    # An `EpsilonSchedule`.
    epsilon_fn: Callable[[int, int, int, float], float] = linearly_decaying_epsilon
    epsilon_train: Fraction = 0.01  # Where the schedule ends.
    epsilon_eval: Fraction = 0.001  # The chance of a random action in evaluation.
    epsilon_decay_period: Count = 250_000  # Counted from when learning starts.
    clip_rewards: bool = True  # To [-1, 1], for learning. Returns are reported raw.
    loss_fn: Callable[..., LossOutput] | None = None  # A `Loss`, in place of the agent's own.
    # Each an `AuxiliaryLoss`.
    auxiliary_losses: Sequence[Callable[..., Mapping[str, jax.Array]]] = ()

    has_target: ClassVar[bool]
    debug_settings: ClassVar[Sequence[tuple[str, int]]]  # With these it learns within 200 steps.

    # What makes one agent differ from another.

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the network's outputs for one state."""

    @abc.abstractmethod
    def q_values(self, outputs: jax.Array) -> jax.Array:
        """From outputs [B, *output_shape] to action values [B, num_actions]."""

    @abc.abstractmethod
    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Any, key: jax.Array
    ) -> LossOutput:
        """See `agents.protocols.Loss`."""

    def network_inputs(self, states: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        """What the network is given, to act on `states` or to be analysed."""
        return (states,)

    def state_values(self, outputs: jax.Array) -> jax.Array:
        """From outputs [B, *output_shape] to the states' values [B]."""
        return self.q_values(outputs).max(axis=-1)

    def policy(self, outputs: jax.Array, key: jax.Array) -> jax.Array:
        """From outputs [B, *output_shape] to the actions [B] of steps that do not explore."""
        return self.q_values(outputs).argmax(axis=-1)

    # What makes replay differ from rollouts.

    @abc.abstractmethod
    def _create_trainer(self) -> Trainer: ...

    @abc.abstractmethod
    def _new_replay(self, num_streams: int) -> ReplayBuffer: ...

    @abc.abstractmethod
    def _example_batch(
        self, states: np.ndarray, actions: np.ndarray, numbers: np.ndarray
    ) -> Any: ...

    @abc.abstractmethod
    def _require_capacity(self, num_streams: int) -> None: ...

    def __post_init__(self) -> None:
        check_fields(self)  # A user's subclass has a constructor of its own.
        is_grayscale = len(self.observation_shape) == 3 and self.observation_shape[-1] == 1
        self.frame_shape = self.observation_shape[:-1] if is_grayscale else self.observation_shape
        self.stack_size = self._stack_size = self.stack_size or (4 if is_grayscale else 1)
        self.eval_mode = False
        self.training_steps = 0
        self.stopwatch = Stopwatch()
        self.dataset: FixedReplayBuffer | None = None  # Offline, it stands in for the replay.
        self.replay_size = replay_source.replay_size()
        self._require_capacity(self.num_envs)

        images = (self.frame_shape, self.observation_dtype, self.pixel_range, self.channels_first)
        network = for_observations(self.network(output_shape=self.output_shape), *images)
        example: Any = np.zeros((2, *self.state_shape), self.observation_dtype)
        inputs = self.network_inputs(example, _FIXED_KEY)
        self._hidden_layers = contract.hidden_layers(network, inputs, self.output_shape)
        self.learner = Learner(
            network,
            self._whole_loss,
            self.optimizer(),
            inputs,
            seeds.derive(self.seed, Stream.LEARNER),
            has_target=self.has_target,
        )
        self._trainer = self._create_trainer()
        self._forward = xla.jit(self.forward)
        # Evaluation has its own actor, so that it leaves no trace in training.
        self._training_actor = self._create_actor(Stream.TRAINING_ACTOR, with_noise=True)
        self._evaluation_actor = self._create_actor(Stream.EVALUATION_ACTOR, with_noise=False)

    def _whole_loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Any, key: jax.Array
    ) -> LossOutput:
        def with_inputs(network: BoundNetwork) -> BoundNetwork:
            """Given states alone, IQN's network gets random levels."""

            def call(states: jax.Array, *others: jax.Array) -> NetworkOutput:
                inputs = (states, *others) if others else self.network_inputs(states, key)
                return network(*inputs)

            return call

        loss, arguments = self.loss_fn or self.loss, (with_inputs(online), with_inputs(target))
        output = loss(*arguments, batch, key)
        contract.require_loss_output(output, contract.name_of(loss), len(batch.actions))
        total, metrics = output.batch_term, dict(output.metrics)
        for auxiliary in self._auxiliary_terms():
            terms = auxiliary(*arguments, batch, key)
            contract.require_scalars(terms, contract.name_of(auxiliary), taken=metrics)
            total, metrics = total + sum(terms.values()), metrics | dict(terms)
        return LossOutput(output.per_sample, total, metrics)

    def _auxiliary_terms(self) -> Sequence[Callable[..., Mapping[str, jax.Array]]]:
        return self.auxiliary_losses

    def check_loss(self) -> list[str]:
        """Traces the loss, so that a mistake in it shows now. Returns the names of its scalars."""
        size, state = self.replay_size.batch_size, self.learner.state
        states = np.zeros((size, *self.state_shape), self.observation_dtype)
        batch = self._example_batch(states, np.zeros(size, np.int32), np.zeros(size, np.float32))
        arguments = (state.params, state.target_params, batch, np.ones(size), state.key)
        return list(jax.eval_shape(self.learner.objective, *arguments)[1].metrics)

    def _create_actor(self, stream: Stream, *, with_noise: bool) -> Actor:
        @xla.jit
        def choose(params: Any, states: jax.Array, key: jax.Array) -> jax.Array:
            noise_key, input_key, policy_key = jax.random.split(key, 3)
            network = self.learner.bind(params, noise_key if with_noise else None)
            return self.policy(network(*self.network_inputs(states, input_key)).outputs, policy_key)

        return Actor(
            self.num_actions,
            self._stack_size,
            lambda states, key: choose(self.learner.state.params, states, key),
            seeds.derive(self.seed, stream),
        )

    def forward(self, params: Any, states: jax.Array) -> NetworkOutput:
        """The network without noise, and with the same random inputs for every state and call."""
        _, *others = self.network_inputs(states[:1], _FIXED_KEY)
        repeated = (other.repeat(len(states), axis=0) for other in others)
        return self.learner.bind(params)(states, *repeated)

    def inspect(self, params: Any, states: np.ndarray) -> NetworkOutput:
        """`forward` on any number of states, as NumPy arrays, with the layers in order."""
        output = xla.in_chunks(self._forward, jax.device_put(params), states)
        return output._replace(activations={n: output.activations[n] for n in self._hidden_layers})

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Transitions drawn uniformly. Training's own draws stay as they were."""
        source = self.dataset or self.replay
        batch = source.sample_transition_batch(count, source.draw_uniformly(count, rng))
        return replay_source.transitions(batch, self.gamma ** getattr(self, "update_horizon", 1))

    def made_up(self, count: int, rng: np.random.Generator) -> Transitions:
        """Random transitions, to try a user's code on before there is any replay."""
        states = rng.integers(2, size=(2, count, *self.state_shape)).astype(self.observation_dtype)
        ones = np.ones(count, np.float32)
        return Transitions(states[0], np.zeros(count, np.int32), ones, self.gamma * ones, states[1])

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

    def _build_replay(
        self, create: Callable[..., ReplayBuffer], num_streams: int, horizon: int
    ) -> ReplayBuffer:
        self._require_capacity(num_streams)
        return create(
            self.frame_shape,
            self._stack_size,
            *self.replay_size,
            horizon,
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
        trainer, steps = self._trainer, self.training_steps
        epsilon = self.epsilon_fn(
            self.epsilon_decay_period, steps, trainer.warmup_steps, self.epsilon_train
        )
        with self.stopwatch("acting"):
            actions = actor.act(frames, epsilon, lambda: trainer.while_acting(self.replay, steps))
        self._acted_on = frames, actions
        return actions.copy()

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
        with self.stopwatch("replay"):
            slots = self.replay.add_round(*self._acted_on, rewards, dones)
            for stream in np.flatnonzero(resets).tolist():
                self.replay.truncate(frames[stream], stream=stream)
        self.training_steps += len(frames)
        self._trainer.after_round(self.replay, self.training_steps, slots, frames)

    def take_metrics(self) -> dict[str, float]:
        """The mean loss, and the loss's other scalars, since the last call."""
        return self._trainer.take_metrics(self.replay)

    def get_statistics(self) -> list[tuple[str, float]]:
        """The count of updates, and the mean loss since the last call or NaN."""
        return [("updates", self.updates), ("loss", self.take_metrics().get("loss", np.nan))]

    def _frames(self, observations: Sequence[Any]) -> np.ndarray:
        # A copy, because an environment may write its next observation over this one.
        frames = np.array(observations, self.observation_dtype, order="C")
        return frames.reshape(len(observations), *self.frame_shape)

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
        self.replay, self.num_envs = replay, state["num_envs"]
        self.training_steps = state["training_steps"]
        self._trainer.load_state(state["trainer"], with_replay=not replay.is_empty())
        self._training_actor.load_state(state["training_actor"])
        self._evaluation_actor.load_state(state["evaluation_actor"])

    def _replay_layout(self) -> Tree:
        return {
            "replay_capacity": self.replay_size.replay_capacity,
            "replay_scheme": getattr(self, "replay_scheme", "rollout"),
        }
