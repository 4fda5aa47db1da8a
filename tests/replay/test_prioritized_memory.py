import numpy as np
import pytest

from replay.prioritized_memory import Memory, PrioritySumTree

CONFIG = {
    "memory_size": 20,
    "batch_size": 32,
    "priority_alpha": 0.6,
    "priority_epsilon": 0.01,
    "clipped_max_priority_score": 2,
    "priority_beta": 0.4,
    "priority_beta_decay_period": 100,
}
S = 1.520259


def filled(count):
    memory = Memory(CONFIG, seed=0)
    for t in range(count):
        memory.add((t, 0, 0.0, t + 1, False))
    return memory


def test_scores_are_clipped_and_absolute():
    tree = PrioritySumTree(20, CONFIG)
    assert [tree.get_priority_score_final(x) for x in (2, 5, -5)] == pytest.approx([S] * 3)
    assert tree.get_priority_score_final(-0.99) == pytest.approx(1)
    with pytest.raises(ValueError, match="NaN"):
        tree.update(0, np.nan)
    with pytest.raises(IndexError):
        tree.add(20)
    assert not tree.tree.any()


def test_indices():
    tree = PrioritySumTree(20, CONFIG)
    assert (tree.num_sum_nodes, tree.num_leaf_nodes, len(tree.tree)) == (19, 20, 39)
    indices = tree.get_leaf_index(np.int64(10)), tree.get_storage_index(24)
    assert (indices, set(map(type, indices))) == ((29, 5), {int})


def test_queries_find_the_leaves_that_were_set_and_never_an_empty_one():
    tree = PrioritySumTree(20, CONFIG)
    for index in (0, 6, 10):
        tree.add(index)
    assert [tree.sample_storage_index(x * S) for x in (0, 0.5, 1.5, 2.5, 3.1)] == [0, 0, 6, 10, 10]
    assert tree.get_total_priority_sum() == pytest.approx(3 * S)
    assert tree.get_priority_prob(6) == pytest.approx(1 / 3)
    tree.tree[0] = 9
    assert tree.get_total_priority_sum() == 9


def test_leaves_run_from_the_deeper_ones():
    tree = filled(20).sum_tree
    assert [tree.sample_storage_index((i + 0.5) * S) for i in range(20)] == [
        *range(12, 20),
        *range(12),
    ]


def test_the_ring_wraps():
    assert [(m.pos, m.cur_size) for m in map(filled, (3, 20, 23))] == [(3, 3), (0, 20), (3, 20)]
    assert filled(23).storage[2][0] == 22


def test_beta_rises_to_one_and_weights_follow_it():
    memory = filled(0)
    betas = [memory.get_priority_beta(epoch, 100, 0.4) for epoch in (0, 80, 500)]
    assert betas == pytest.approx([0.4, 0.88, 1])
    assert memory.get_weight(0.25, 80) == pytest.approx(0.160428, abs=1e-6)
    with pytest.raises(RuntimeError):
        memory.sample(0)


def test_one_draw_from_each_stratum():
    memory = filled(5)
    strata = memory.build_prob_interval(7) // (memory.sum_tree.total / 7)
    assert strata.tolist() == list(range(7))


def test_losses_reprioritise_the_latest_sample():
    memory = filled(2)
    rows, weights = memory.sample(0)
    assert (len(rows), set(weights)) == (32, {1})
    with pytest.raises(ValueError, match="3 losses"):
        memory.update([1, 2, 3])
    memory.update([0.99 if state else 9 for state, *_ in rows])

    rows, weights = memory.sample(100)
    states = np.array([row[0] for row in rows])
    assert abs(states.sum() - 32 / (1 + S)) < 1
    np.testing.assert_allclose(weights, np.where(states, 1, 1 / S), rtol=1e-6)
