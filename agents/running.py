"""An agent at work: it holds the pure core's state, acts and learns. `base_agent.py` saves it."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import numpy.typing as npt

from agents import seeds
from agents.acting.actor import Actor, Order
from agents.acting.chunks import Chunk
from agents.acting.exploration import linearly_decaying_epsilon
from agents.acting.policy import Policy, Step
from agents.auxiliary.module import AuxiliaryModule
from agents.backend import packing, sharing, xla
from agents.backend.stopwatch import Stopwatch
from agents.definition import FIXED_KEY, Definition
from agents.learning.driver import NOTHING_LEARNED, Driver, Parts
from agents.learning.learner import Learner
from agents.learning.schedule import Schedule
from agents.protocols import LearnerState, NetworkOutput, Transitions
from agents.seeds import Stream
from replay.circular_replay_buffer import ReplayBuffer
from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer


@dataclasses.dataclass(eq=False, kw_only=True)
class RunningAgent(Definition):
    # What makes replay differ from rollouts.

    @abc.abstractmethod
    def update_schedule(self, *, offline: bool = False) -> Schedule: ...

    @property
    @abc.abstractmethod
    def first_update_step(self) -> int: ...

    @property
    @abc.abstractmethod
    def _kept_shape(self) -> tuple[int, ...]:
        """See `Policy.kept_shape`."""

    @abc.abstractmethod
    def _create_driver(self, parts: Parts) -> Driver[Any]: ...

    @abc.abstractmethod
    def _new_replay(self, num_streams: int) -> ReplayBuffer: ...

    @abc.abstractmethod
    def _require_capacity(self, num_streams: int) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eval_mode = False
        self.stopwatch = Stopwatch()
        self.dataset: FixedReplayBuffer | None = None  # Offline, it stands in for the replay.
        self.replay_location: Literal["device", "host"] = "host"  # Where batches are drawn.
        self._require_capacity(self.num_envs)

        algorithm, inputs, self._hidden_layers = self._create_algorithm()
        # A user's subclass may build its seed into its loss, so it traces programs of its own.
        shared = sharing.current() if type(self).__module__.startswith("agents.") else None
        learner_seed = seeds.derive(self.seed, Stream.LEARNER)
        self.learner = Learner(algorithm, inputs, learner_seed, shared)
        num_weights = sum(array.size for array in jax.tree.leaves(self.learner.state.params))
        self._compiler = dataclasses.replace(
            xla.gpu_options(), num_weights=num_weights, shared=shared
        )
        self._forward = self._compiler.jit(self.forward, "forward")
        self._exploration_start = 0  # The step from which epsilon's schedule counts.
        # Evaluation has its own actor, so that it leaves no trace in training.
        self._training_actor = self._create_actor(is_training=True)
        self.evaluation_actor = self._create_actor(is_training=False)
        # Training's state is in the driver, or while there is none in the form of a save.
        self._steps, self._saved_training, self._replay_start = 0, NOTHING_LEARNED, 0
        self._is_offline = False
        self._driver: Driver[Any] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        field = self.__dataclass_fields__.get(name)
        is_setting = field.init if field else name == "replay_location"
        if is_setting and "_driver" in vars(self) and not _is_same(value, getattr(self, name)):
            self._before_changing(name, value)
        super().__setattr__(name, value)

    def _before_changing(self, name: str, value: Any) -> None:
        has_modules = name == "auxiliary_losses" and any(
            isinstance(each, type | AuxiliaryModule) for each in (*value, *self.auxiliary_losses)
        )
        if name in self.fixed_settings or has_modules:
            raise SettingError(
                f"{type(self).__name__}.{name} cannot change once the agent is built. "
                "Bind it or pass it, and build a new agent."
            )
        if name.startswith("epsilon_"):  # The host reads these at every step.
            self._training_actor.message = self.evaluation_actor.message = None
        else:  # It may have been compiled in.
            self._dismiss_driver()
            self._compiler = dataclasses.replace(self._compiler, shared=None)
            self._forward = self._compiler.jit(lambda params, x: self.forward(params, x))
            self._training_actor.compile(self._compiler)
            self.evaluation_actor.compile(self._compiler)

    def check_loss(self) -> list[str]:
        """Traces the loss, so that a mistake in it shows now. Returns the names of its scalars."""

        def metrics(state: LearnerState) -> Any:
            arguments = (state.params, state.target_params, self._example_sample(), state.key)
            return self.learner.algorithm.objective(*arguments)[1].metrics

        def names() -> list[str]:
            return list(jax.eval_shape(metrics, self.learner.state))

        return sharing.once(self._compiler.shared, "metric names", names)

    def _create_actor(self, *, is_training: bool) -> Actor:
        def choose(params: Any, states: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            noise_key, input_key, policy_key = jax.random.split(key, 3)
            network = self.learner.algorithm.bind(params, noise_key if is_training else None)
            outputs = network(*self.network_inputs(states, input_key)).outputs
            return self.policy(outputs, policy_key), outputs.astype(np.float32)

        def epsilon(step: int) -> float:
            if not is_training:
                return self.epsilon_eval
            period, warmup = self.epsilon_decay_period, getattr(self, "min_replay_history", 0)
            step = max(step - self._exploration_start, 0)
            return _without_gin(self.epsilon_fn)(period, step, warmup, self.epsilon_train)

        policy = Policy(self.num_actions, choose, self._kept_shape if is_training else (0,))
        stream = Stream.TRAINING_ACTOR if is_training else Stream.EVALUATION_ACTOR
        seed = seeds.derive(self.seed, stream)
        return Actor(policy, self._stack_size, epsilon, self._compiler, seed, stream.name)

    def forward(self, params: Any, states: jax.Array) -> NetworkOutput:
        """The network without noise, and with the same random inputs for every state and call."""
        _, *others = self.network_inputs(states[:1], FIXED_KEY)
        repeated = (other.repeat(len(states), axis=0) for other in others)
        return self.learner.algorithm.bind(params)(states, *repeated)

    def inspect(self, params: Any, states: np.ndarray) -> NetworkOutput:
        """`forward` on any number of states, as NumPy arrays, with the layers in order."""
        output = xla.in_chunks(self._forward, jax.device_put(params), states)
        return output._replace(activations={n: output.activations[n] for n in self._hidden_layers})

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Transitions drawn uniformly. Training's own draws stay as they were."""
        source = self.dataset or self.replay
        batch = source.sample_transition_batch(count, source.draw_uniformly(count, rng))
        discount = self.gamma**self.reading.longest_horizon
        discounts = np.where(batch.terminal, 0, discount).astype(np.float32)
        return Transitions(batch.state, batch.action, batch.reward, discounts, batch.next_state)

    def dummy_batch(self, count: int, rng: np.random.Generator) -> Transitions:
        """Random transitions, to try a user's code on before there is any replay."""
        states = rng.integers(2, size=(2, count, *self.state_shape)).astype(self.observation_dtype)
        ones = np.ones(count, np.float32)
        return Transitions(states[0], np.zeros(count, np.int32), ones, self.gamma * ones, states[1])

    @property
    def training_steps(self) -> int:
        return self._driver.steps if self._driver else self._steps

    @training_steps.setter
    def training_steps(self, steps: int) -> None:
        self._dismiss_driver()
        self._steps, self._saved_training = steps, self._saved_training | {"step": steps}

    @property
    def updates(self) -> int:
        return self._driver.updates if self._driver else self._saved_training["updates"]

    @functools.cached_property
    def replay(self) -> ReplayBuffer:
        """Made on first use, so that evaluation and analysis do not pay for it."""
        return self._new_replay(self.num_envs)

    def _build_replay(self, create: Callable[..., ReplayBuffer], num_streams: int) -> ReplayBuffer:
        self._require_capacity(num_streams)
        return create(
            self.frame_shape,
            self._stack_size,
            *self.replay_size,
            self.reading.longest_horizon,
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
            result = self._evaluator(frames).start_acting(self.learner.acting_params, 0)
            return packing.fetch(result)[0].astype(np.int64)
        self._acted_on = frames, self._driver_for(len(frames)).act(frames)
        return self._acted_on[1].astype(np.int64)

    def batch_observe(
        self, observations: Sequence[Any], rewards: npt.ArrayLike, dones: Any, resets: Any
    ) -> None:
        """Stores what the last actions led to, and makes the updates that are due."""
        frames = self._frames(observations)
        scalars = (np.array(rewards, np.float32), np.array(dones, bool), np.array(resets, bool))
        step = Step(frames, *(column.reshape(len(frames)) for column in scalars))
        if self.eval_mode:
            self.evaluation_actor.observe(step)
        else:
            self._driver_for(len(frames)).observe(*self._acted_on, step)

    @property
    def plays_chunks(self) -> bool:
        """False if a subclass has its own `batch_act` or `batch_observe`: a chunk skips them."""
        return all(
            getattr(getattr(self, name), "__func__", None) is getattr(RunningAgent, name)
            for name in ("batch_act", "batch_observe")
        )

    def play_chunk(self, observations: Sequence[Any], order: Order) -> Chunk:
        """As `batch_act` and `batch_observe` for many steps, in one dispatch."""
        frames = self._frames(observations)
        if self.eval_mode:
            return self._evaluator(frames).play(self.learner.acting_params, order, 0)
        return self._driver_for(len(frames)).play(frames, order)

    def end_evaluation(self) -> None:
        """Cuts the episodes that `play_chunk` left unfinished."""
        actor = self.evaluation_actor
        actor.observe(actor.latest._replace(truncations=np.ones_like(actor.latest.truncations)))

    def _evaluator(self, frames: np.ndarray) -> Actor:
        if self._driver:
            self._driver.require_finite_losses()
        self.evaluation_actor.see(frames)
        return self.evaluation_actor

    def _driver_for(self, num_envs: int, *, offline: bool = False) -> Driver[Any]:
        """Made on first use, so that evaluation and analysis do not pay for it."""
        is_same_use = (num_envs, offline) == (self.num_envs, self._is_offline)
        if self._driver and is_same_use and self._driver.serves(self.replay):
            return self._driver
        self._dismiss_driver()
        self._is_offline = offline
        self._fit_replay_to(num_envs)
        parts = Parts(
            self.learner,
            self._training_actor,
            self.replay,
            self.check_loss(),
            getattr(self, "overlap", False),
            self._compiler,
            self.stopwatch,
        )
        self._driver = self._create_driver(parts)
        return self._driver

    def _dismiss_driver(self) -> None:
        if self._driver:
            self._steps, self._saved_training = self._driver.steps, self._driver.saved_state()
            self._driver = None

    def restart_annealing(self) -> None:
        """Takes n and gamma back to where they started, if they anneal."""
        if self._driver:
            self._driver.restart_annealing()
        self._saved_training = self._saved_training | {"annealed_from": self.updates}

    def restart_exploration(self) -> None:
        """Epsilon's schedule begins again, with its warm-up."""
        self._exploration_start, self._training_actor.message = self.training_steps, None

    def cut_episodes(self) -> None:
        """Truncates the training episodes that are under way, in the replay too."""
        if not self.replay.is_empty():
            self._driver_for(self.num_envs).cut_episodes()

    def forget_replay(self) -> None:
        """Empties the replay. Learning waits until it has warmed up again."""
        self._dismiss_driver()
        self.replay.forget()
        self._replay_start = self._steps
        self._saved_training = self._saved_training | {"in_flight": None}

    def take_metrics(self) -> dict[str, float]:
        """The mean loss, and the loss's other scalars, since the last call."""
        if not (self._driver or self._saved_training["metric_count"]):
            return {}
        return self._driver_for(self.num_envs, offline=self._is_offline).take_metrics()

    def get_statistics(self) -> list[tuple[str, float]]:
        """The count of updates, and the mean loss since the last call or NaN."""
        return [("updates", self.updates), ("loss", self.take_metrics().get("loss", np.nan))]

    def _frames(self, observations: Sequence[Any]) -> np.ndarray:
        # A copy, because an environment may write its next observation over this one.
        frames = np.array(observations, self.frame_dtype, order="C")
        return frames.reshape(len(observations), *self.frame_shape)

    def _fit_replay_to(self, num_envs: int) -> None:
        if num_envs == self.num_envs:
            return
        if not self.replay.is_empty():
            raise SettingError(
                f"This agent's replay holds {self.num_envs} environment(s), "
                f"so it cannot go on training with {num_envs}."
            )
        vars(self).update(replay=self._new_replay(num_envs), num_envs=num_envs)


def _without_gin(epsilon_fn: Callable[..., float]) -> Callable[..., float]:
    """The usual schedule has no bindings, and gin would take 25 µs a step to find that out."""
    return inspect.unwrap(epsilon_fn) if epsilon_fn is linearly_decaying_epsilon else epsilon_fn


def _is_same(value: Any, other: Any) -> bool:
    return value is other or (isinstance(value, int | float | str) and bool(value == other))
