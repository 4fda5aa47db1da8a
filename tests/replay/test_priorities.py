import numpy as np
import pytest

from replay.core.priorities import PriorityRule
from replay.core.sum_tree import SumTree
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from tests.replay.model import filled

RULE = PriorityRule(alpha=0.6, epsilon=0.01, clip=2, beta=0.4, beta_period=100)


def test_priorities_are_clipped_and_take_the_absolute_value():
    np.testing.assert_allclose(RULE.priorities([2, 5, -5, np.inf]), 1.520259, atol=1e-6)
    np.testing.assert_allclose(PriorityRule().priorities([9, 0]), [3, 1e-5])
    with pytest.raises(ValueError, match="NaN"):
        RULE.priorities([1, np.nan])


def test_beta_rises_to_one():
    assert [RULE.beta_at(step) for step in (0, 80, 100, 500)] == pytest.approx([0.4, 0.88, 1, 1])
    assert PriorityRule().beta_at(10**9) == 0.5
    # Probability 0.25 in a batch of 32, against 1/32, whose raw weight is 1.
    np.testing.assert_allclose(RULE.weights(np.array([0.25, 1 / 32]), 80), [0.160428, 1], atol=1e-6)


def test_leaves_of_a_tree_of_twenty():
    tree, score = SumTree(20), 1.520259
    tree.set(np.array([0, 6, 10]), score)
    assert tree.tree[29] == score
    assert tree.find(np.array([0.5, 1.5, 2.5]) * score).tolist() == [0, 6, 10]
    tree.set(np.arange(20), 1.0)
    assert tree.find(np.arange(20) + 0.5).tolist() == [*range(12, 20), *range(12)]


@pytest.mark.parametrize("capacity", [1, 2, 3, 5, 8, 20, 33, 1000])
def test_sums_never_drift_and_empty_leaves_are_never_drawn(capacity):
    rng, tree = np.random.default_rng(capacity), SumTree(capacity)
    for _ in range(200):
        indices = rng.integers(capacity, size=4)
        tree.set(indices, 10.0 ** rng.integers(-12, 12, size=4) * rng.integers(2, size=4))
        sums = np.arange(capacity - 1)
        np.testing.assert_array_equal(
            tree.tree[sums], tree.tree[2 * sums + 1] + tree.tree[2 * sums + 2]
        )
        if tree.total:
            queries = np.append(tree.stratify(8, rng), [0, tree.total, tree.total * (1 + 1e-9)])
            assert (tree.leaves[tree.find(queries)] > 0).all()


def test_strata_are_equal_and_ascending():
    tree = SumTree(4)
    tree.set(np.arange(4), 5.0)
    assert (tree.stratify(10, np.random.default_rng(0)) // 2).tolist() == list(range(10))


@pytest.mark.parametrize("seed", range(5))
def test_transitions_are_drawn_in_proportion_to_their_priorities(seed):
    case = filled(PrioritizedReplayBuffer, seed, steps=300, size=27)
    slots = np.array(sorted(case.model.transitions(case.size)))
    losses = case.rng.random(len(slots)) * 9
    case.buffer.update_priorities(slots, losses)
    drawn = np.concatenate([case.buffer.sample_transition_batch(64).indices for _ in range(500)])
    expected = np.zeros(case.buffer.replay_capacity)
    expected[slots] = len(drawn) * losses**0.5 / (losses**0.5).sum()
    counts = np.bincount(drawn, minlength=len(expected))
    assert (np.abs(counts - expected) <= 5 * expected**0.5).all()


def test_new_transitions_enter_at_the_largest_priority_and_weights_undo_them():
    buffer = PrioritizedReplayBuffer((1,), 1, 4, 2)
    for t in range(3):
        buffer.add([t], 0, 0, 0)
    assert buffer.get_priority([0, 1, 2]).tolist() == [1, 1, 0]
    buffer.set_priority([0, 1, 2], [16, 4, 3])
    assert buffer.get_priority([0, 1, 2]).tolist() == [16, 4, 0]
    assert buffer.importance_weights([0, 1]).tolist() == [0.5, 1]
    buffer.set_priority([0], [2])
    for t in range(3):
        buffer.add([t], 0, 0, 0)
    assert buffer.get_priority([0, 1, 2, 3]).tolist() == [16, 0, 16, 16]
    with pytest.raises(ValueError, match="finite"):
        buffer.set_priority([0], [np.nan])
