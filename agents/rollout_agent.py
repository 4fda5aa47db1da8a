"""The agents that learn from their latest steps alone, with no target network."""

import dataclasses

import jax
import numpy as np

from agents import seeds
from agents.backend import xla
from agents.base_agent import BaseAgent
from agents.config.settings import Fraction, PositiveCount
from agents.learning.rollout_trainer import RolloutSchedule, RolloutTrainer
from agents.protocols import RolloutBatch
from replay.circular_replay_buffer import ReplayBuffer
from replay.errors import SettingError


@dataclasses.dataclass(eq=False, kw_only=True)
class RolloutAgent(BaseAgent):
    """Its loss is given a `RolloutBatch` of `ReplayBuffer.batch_size` steps.

    The buffer only stores the frames: for the rollout under way, and for analysis afterwards.
    """

    rollout_length: PositiveCount = 128  # Steps of each environment.
    num_epochs: PositiveCount = 4
    trace_lambda: Fraction = 0.95

    has_target = False
    debug_settings = (("rollout_length", 16),)

    def _create_trainer(self) -> RolloutTrainer:
        @xla.jit
        def judge(params: object, states: jax.Array) -> tuple[jax.Array, jax.Array]:
            outputs = self.forward(params, states).outputs
            return outputs, self.state_values(outputs)

        def evaluate(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return jax.device_get(judge(self.learner.state.params, states))

        schedule = RolloutSchedule(
            self.rollout_length, self.num_epochs, self.gamma, self.trace_lambda
        )
        seed = seeds.derive(self.seed, seeds.Stream.MINIBATCHES)
        return RolloutTrainer(self.learner, self.stopwatch, schedule, evaluate, seed)

    def _example_batch(
        self, states: np.ndarray, actions: np.ndarray, numbers: np.ndarray
    ) -> RolloutBatch:
        outputs = np.zeros((len(states), *self.output_shape), np.float32)
        return RolloutBatch(states, actions, numbers, numbers, outputs)

    def _require_capacity(self, num_streams: int) -> None:
        # At worst every step is a truncated episode: its padding, itself and its last frame.
        needed = (self._stack_size + 1) * (self.rollout_length + 1) * num_streams
        if self.replay_size.replay_capacity < needed:
            raise SettingError(
                f"ReplayBuffer.replay_capacity is {self.replay_size.replay_capacity:,}, and "
                f"rollouts of {self.rollout_length} in {num_streams} stream(s) need {needed:,}."
            )

    def _new_replay(self, num_streams: int) -> ReplayBuffer:
        return self._build_replay(ReplayBuffer, num_streams, horizon=1)
