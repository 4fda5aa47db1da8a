"""Prioritized memory of whole records, on the sum tree and the priority rule that Rainbow uses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.core.priorities import PriorityRule
from replay.core.sum_tree import SumTree


class PrioritySumTree(SumTree):
    """Holds the priorities of losses. A storage index counts leaves; a leaf index, all nodes."""

    def __init__(self, capacity: int, config: Mapping[str, Any]) -> None:
        if capacity < 1:
            raise ValueError(f"The capacity is {capacity}, and must be 1 or more.")
        super().__init__(capacity)
        self.num_leaf_nodes = capacity
        self._clip = config["clipped_max_priority_score"]
        self._rule = PriorityRule(
            alpha=config["priority_alpha"], epsilon=config["priority_epsilon"], clip=self._clip
        )

    def get_leaf_index(self, storage_index: int) -> int:
        return int(storage_index) + self.num_sum_nodes

    def get_storage_index(self, leaf_index: int) -> int:
        return int(leaf_index) - self.num_sum_nodes

    def get_priority_score_final(self, loss: float) -> float:
        return float(self._rule.priorities(loss))

    def update(self, storage_index: npt.ArrayLike, loss: npt.ArrayLike) -> None:
        """Sets the priority at a storage index from a loss. Both may be arrays."""
        indices = np.ravel(storage_index)
        if ((indices < 0) | (indices >= self.num_leaf_nodes)).any():
            raise IndexError(f"{indices} goes beyond a tree of {self.num_leaf_nodes} leaves.")
        self.set(indices, self._rule.priorities(np.ravel(loss)))

    def add(self, storage_index: int, priority_score: float | None = None) -> None:
        self.update(storage_index, self._clip if priority_score is None else priority_score)

    def get_total_priority_sum(self) -> float:
        return self.total

    def get_priority_prob(self, storage_index: int) -> float:
        return float(self.leaves[storage_index]) / self.total

    def sample_storage_index(self, value: float) -> int:
        return int(self.find(np.array([value]))[0])


class Memory:
    """A ring of records such as (state, action, reward, next_state, crashed).

    `config` has the keys memory_size, batch_size, priority_alpha, priority_epsilon,
    clipped_max_priority_score, priority_beta and priority_beta_decay_period.
    """

    def __init__(self, config: Mapping[str, Any], *, seed: int | None = None) -> None:
        self.memory_size: int = config["memory_size"]
        self.batch_size: int = config["batch_size"]
        self.sum_tree = PrioritySumTree(self.memory_size, config)
        self.storage: list[Any] = [None] * self.memory_size
        self.pos = self.cur_size = 0
        self._rule = PriorityRule(
            beta=config["priority_beta"], beta_period=config["priority_beta_decay_period"]
        )
        self._rng = np.random.default_rng(seed)
        self._sampled = np.zeros(0, np.int64)

    def add(self, record: Any) -> None:
        """Stores a record, at the largest possible priority."""
        self.storage[self.pos] = record
        self.sum_tree.add(self.pos)
        self.pos = (self.pos + 1) % self.memory_size
        self.cur_size = min(self.cur_size + 1, self.memory_size)

    def build_prob_interval(self, count: int) -> np.ndarray:
        return self.sum_tree.stratify(count, self._rng)

    def get_priority_beta(self, epoch: int, period: int, beta0: float) -> float:
        return dataclasses.replace(self._rule, beta=beta0, beta_period=period).beta_at(epoch)

    def get_weight(self, probability: float, epoch: int) -> float:
        """The importance weight before normalisation. Train on the weights that `sample` gives."""
        return (self.batch_size * probability) ** -self._rule.beta_at(epoch)

    def sample(self, epoch: int) -> tuple[list[Any], np.ndarray]:
        """Records [B], one from each stratum, and their weights [B], of which the largest is 1."""
        if not self.sum_tree.total:
            raise RuntimeError("The memory holds no record to sample.")
        self._sampled = self.sum_tree.find(self.build_prob_interval(self.batch_size))
        weights = self._rule.weights(self.sum_tree.leaves[self._sampled], epoch)
        return [self.storage[index] for index in self._sampled], weights

    def update(self, losses: npt.ArrayLike) -> None:
        """Sets the priorities of the latest sample from its losses [B], in its order."""
        if np.size(losses) != len(self._sampled):
            raise ValueError(
                f"Got {np.size(losses)} losses for a sample of {len(self._sampled)} rows."
            )
        self.sum_tree.update(self._sampled, losses)
