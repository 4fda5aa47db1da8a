"""What defines an agent: its settings, its outputs and its loss. `running.py` runs it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from flax import linen as nn

from agents.acting.exploration import linearly_decaying_epsilon
from agents.auxiliary.module import AuxiliaryModule
from agents.config.settings import Count, Fraction, PositiveCount, check_fields
from agents.learning import contract
from agents.learning.algorithm import Algorithm, Target
from agents.learning.optimizers import create_optimizer
from agents.learning.whole_loss import Sample, WholeLoss
from agents.networks.base import for_observations
from agents.networks.images import has_channels_first
from agents.networks.nature import NatureNetwork
from agents.protocols import BoundNetwork, LossOutput
from agents.sources import replay_source
from agents.sources.window import Reading, Window
from replay.errors import SettingError

FROM_ENVIRONMENT: tuple[str, ...]
FROM_ENVIRONMENT = ("num_actions", "observation_shape", "observation_dtype", "num_envs", "seed")
FROM_ENVIRONMENT += ("pixel_range", "channels_first")
FIXED_KEY: Any = np.zeros(2, np.uint32)


@dataclasses.dataclass(eq=False, kw_only=True)
class Definition(abc.ABC):
    """Periods count agent steps over all environments."""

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
    # Each an `AuxiliaryLoss` or an `AuxiliaryModule`.
    auxiliary_losses: Sequence[Callable[..., Mapping[str, jax.Array]]] = ()
    augmentation: Callable[..., jax.Array] | None = None  # Of the states that it learns from.

    has_target: ClassVar[bool]
    debug_settings: ClassVar[Sequence[tuple[str, int]]]  # With these it learns within 200 steps.
    # The state is built on these, so assigning to one is refused. Any other takes effect.
    fixed_settings: ClassVar[tuple[str, ...]] = (
        *FROM_ENVIRONMENT,
        *("network", "optimizer", "stack_size", "gamma"),
    )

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

    @abc.abstractmethod
    def _example_batch(self, states: Any, actions: np.ndarray, numbers: np.ndarray) -> Any: ...

    def __post_init__(self) -> None:
        check_fields(self)  # A user's subclass has a constructor of its own.
        is_grayscale = len(self.observation_shape) == 3 and self.observation_shape[-1] == 1
        self.frame_shape = self.observation_shape[:-1] if is_grayscale else self.observation_shape
        self.stack_size = self._stack_size = self.stack_size or (4 if is_grayscale else 1)
        self.replay_size = replay_source.replay_size()
        losses: Sequence[Any] = self.auxiliary_losses
        self.auxiliary_losses = [
            each() if isinstance(each, type) and issubclass(each, AuxiliaryModule) else each
            for each in losses
        ]

    @property
    def reading(self) -> Reading:
        """What it wants of a replay's windows."""
        return Reading(1, self.gamma, window_steps=self._whole_loss().window_steps)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (*self.frame_shape, self._stack_size)

    @property
    def frame_dtype(self) -> np.dtype[Any]:
        """The observations' on the device, which has no 64-bit types."""
        return np.dtype(jax.dtypes.canonicalize_dtype(self.observation_dtype))

    def _create_algorithm(self) -> tuple[Algorithm, tuple[jax.Array, ...], list[str]]:
        """Also inputs for its network, and the names of the hidden layers in order."""
        images = (self.frame_shape, self.observation_dtype, self.pixel_range, self.channels_first)
        network = for_observations(self.network(output_shape=self.output_shape), *images)
        example: Any = np.zeros((2, *self.state_shape), self.observation_dtype)
        inputs = self.network_inputs(example, FIXED_KEY)
        hidden_layers = contract.hidden_layers(network, inputs, self.output_shape)
        algorithm = Algorithm(
            network, self._whole_loss, self._example_sample, self.optimizer(), self._target()
        )
        return algorithm, inputs, hidden_layers

    def _target(self) -> Target | None:
        return None

    def _whole_loss(self) -> WholeLoss:
        losses = (self.loss_fn or self.loss, self._auxiliary_terms())
        augment = self._augment if self.augmentation else None
        return WholeLoss(*losses, self.network_inputs, augment, self.num_actions)

    def _augment(self, states: jax.Array, key: jax.Array) -> jax.Array:
        assert self.augmentation
        if len(self.frame_shape) < 2:
            raise SettingError(
                f"{type(self).__name__}.augmentation needs images, not observations of "
                f"{self.observation_shape}."
            )
        if self.channels_first or (
            self.channels_first is None and has_channels_first(self.frame_shape)
        ):
            return jnp.moveaxis(self.augmentation(jnp.moveaxis(states, 1, 3), key), 3, 1)
        return self.augmentation(states, key)

    def _auxiliary_terms(self) -> Sequence[Callable[..., Mapping[str, jax.Array]]]:
        return self.auxiliary_losses

    def _example_sample(self) -> Sample:
        """Zeros, to trace with."""
        size, steps = self.replay_size.batch_size, self._whole_loss().window_steps
        states = jnp.zeros((size, *self.state_shape), self.frame_dtype)
        batch = self._example_batch(states, np.zeros(size, np.int32), np.zeros(size, np.float32))
        frames = jnp.zeros((size, self._stack_size + steps, *self.frame_shape), self.frame_dtype)
        columns = (jnp.zeros((size, steps), kind) for kind in (np.int32, np.float32, bool))
        return Sample(batch, np.ones(size), Window(frames, *columns) if steps else None)
