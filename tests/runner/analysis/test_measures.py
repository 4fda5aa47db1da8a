import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from agents import DQNAgent
from runner import analysis
from runner.analysis.measures import default_num_states
from runner.envs import stacked_atari_environment
from tests.runner.analysis.helpers import coherence_q99_by_hand

RNG = np.random.default_rng(0)


def with_singular_values(values, rows=100):
    left, right = (np.linalg.qr(RNG.normal(size=(n, len(values))))[0] for n in (rows, len(values)))
    return left * values @ right.T


def real_features():
    env, agent = stacked_atari_environment("Seaquest"), DQNAgent(num_actions=18)
    env.reset(seed=0)
    states = np.array([env.step(action)[0] for action in RNG.integers(18, size=400)])
    return agent.inspect(agent.learner.params, states).features[:, :200]


@pytest.mark.parametrize(
    "make",
    [
        lambda: RNG.normal(size=(200, 30)),
        lambda: RNG.normal(size=(20, 30)),
        lambda: RNG.normal(size=(200, 4)) @ RNG.normal(size=(4, 30)),
        real_features,
    ],
    ids=["random", "wide", "low rank", "real"],
)
def test_coherence_and_norms_equal_the_projectors(make):
    matrix = make()
    exact = matrix.astype(np.float64)
    inverse, rank = scipy.linalg.pinv(exact, atol=1e-5, rtol=0, return_rank=True)
    expected = np.linalg.norm(exact @ inverse, axis=0) ** 2  # Of the n x n projector's columns.
    coherence, norms = analysis.calculate_coherence(matrix)
    np.testing.assert_allclose(norms, expected, atol=1e-6, rtol=0)
    assert coherence == pytest.approx(len(matrix) * expected.max() / rank, abs=1e-6)


def test_a_zero_matrix_has_rank_one_and_no_nan():
    zeros = np.zeros((10, 3))
    direction = np.linalg.svd(zeros)[0][:, :1]
    coherence, norms = analysis.calculate_coherence(zeros)
    np.testing.assert_allclose(
        norms, np.linalg.norm(direction @ direction.T, axis=0) ** 2, atol=1e-6
    )
    assert coherence == pytest.approx(10)
    measures = analysis.feature_measures(zeros)
    ranks = ("rank", "relative_rank", "srank", "feature_rank", "effective_rank")
    assert [measures[name] for name in ranks] == [1, 0, 0, 0, 0]


def test_known_coherences():
    assert analysis.calculate_coherence(np.eye(12)[:, :3])[0] == pytest.approx(4)
    assert analysis.calculate_coherence(np.ones((12, 1)))[0] == pytest.approx(1)
    assert analysis.effective_dimension(np.eye(12)[:, :3]) == pytest.approx(12)
    assert analysis.calculate_coherence(np.diag([1, 0.1, 0.1]), thresh=0.5)[0] == pytest.approx(3)


def test_ranks():
    # The sum is 100, the feature rank's threshold 0.1, and float32 rounding 90 * 100 * 1.2e-7.
    matrix = with_singular_values([90, 8, 1.5, 0.45, 0.0499, 1e-4, 1e-7])
    assert analysis.rank(matrix) == 6
    assert analysis.relative_rank(matrix) == 5
    assert analysis.feature_rank(matrix) == 4
    assert analysis.srank(matrix) == 3
    assert analysis.srank(np.eye(100)) == 99
    assert analysis.effective_rank(with_singular_values([2, 1, 1])) == pytest.approx(2**1.5)


def test_leverage_quantiles():
    column = np.sqrt(np.arange(101.0))[:, None]
    assert analysis.leverage_quantiles(column) == pytest.approx(np.array([50, 90, 99]) / 5050)


def test_the_published_measures_count_rounding_and_can_be_pinned():
    low_rank = (RNG.random((512, 5)) @ RNG.random((5, 64)) * 80).astype(np.float32)
    assert (analysis.rank(low_rank), analysis.relative_rank(low_rank)) == (64, 5)
    lone_unit = np.column_stack([RNG.random((512, 8)), np.eye(512)[0] * 0.01])
    assert analysis.effective_dimension(lone_unit) == pytest.approx(512)


def test_coherence_q99_of_one_column_is_the_percentile_of_its_squares_over_their_mean():
    found = analysis.feature_measures(np.sqrt(np.arange(101.0))[:, None])
    assert (found["coherence_q99"], found["coherence"]) == pytest.approx((99 / 50, 100 / 50))


def test_a_matrix_of_several_blocks_gives_what_one_svd_does():
    matrix = np.maximum(RNG.normal(size=(9000, 12)), 0) * np.r_[0, np.logspace(-3, 2, 11)]
    left, values, _ = np.linalg.svd(matrix, full_matrices=False)
    norms = (left[:, values > 1e-5] ** 2).sum(axis=1)
    np.testing.assert_allclose(analysis.calculate_coherence(matrix)[1], norms, atol=1e-12)
    expected = 9000 * np.quantile(norms, 0.99) / 11
    assert analysis.feature_measures(matrix)["coherence_q99"] == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-8, 1, 10, 30, 100, 1e6])
def test_coherence_q99_counts_no_rounding_at_any_scale(scale):
    factor, mixing = RNG.random((512, 5), np.float32), RNG.random((5, 64), np.float32)
    found = analysis.feature_measures(factor @ mixing * np.float32(scale))
    assert found["numerical_rank"] == 5
    assert found["coherence_q99"] == pytest.approx(coherence_q99_by_hand(factor), rel=1e-4)


def test_coherence_q99_hardly_moves_with_the_number_of_states_and_its_interval_covers():
    rng = np.random.default_rng(1)
    population = rng.standard_t(4, size=(65_536, 8)) * np.logspace(0, -3, 8)
    truth = analysis.feature_measures(population)
    draws = [analysis.feature_measures(part) for part in np.split(population, 32)]
    assert {found["numerical_rank"] for found in [truth, *draws]} == {8}
    assert truth["coherence"] > 3 * np.median([found["coherence"] for found in draws])
    values, low, high = (
        np.array([found[f"coherence_q99{end}"] for found in draws]) for end in ("", "_low", "_high")
    )
    assert values.mean() == pytest.approx(truth["coherence_q99"], rel=0.05)
    assert np.mean((low <= truth["coherence_q99"]) & (truth["coherence_q99"] <= high)) >= 0.9
    assert np.mean(high - low) < 6 * values.std()


@pytest.mark.parametrize("n", [100, 368, 2048, 32_768])
def test_the_interval_lies_between_the_binomials_order_statistics(n):
    found = analysis.feature_measures(np.sqrt(np.arange(1.0, n + 1))[:, None])
    fewest, most = scipy.stats.binom.ppf([0.025, 0.975], n, 0.01)
    mean = (n + 1) / 2
    assert found["coherence_q99_low"] == pytest.approx((n - most) / mean)
    assert found["coherence_q99_high"] == pytest.approx((n + 1 - fewest) / mean if fewest else n)


@pytest.mark.parametrize(("share", "is_bound"), [(0.985, 0), (0.995, 1)])
def test_a_leverage_above_099_makes_a_lower_bound(share, is_bound):
    column = np.sqrt(np.r_[share, np.full(499, (1 - share) / 499)])[:, None]
    found = analysis.feature_measures(column)
    assert (found["one_state_dominates"], found["coherence_q99_is_bound"]) == (is_bound, 0)


def test_coherence_q99_is_a_bound_if_a_hundredth_of_the_states_are_pinned():
    assert analysis.feature_measures(np.eye(200)[:, :5])["coherence_q99_is_bound"] == 1


def test_the_default_is_16_states_a_feature_within_limits():
    sizes = [default_num_states(features) for features in (16, 256, 512, 2048, 5000)]
    assert sizes == [2048, 4096, 8192, 32_768, 32_768]


def test_dormant_ratio_takes_a_channel_as_one_unit():
    activations = np.ones((6, 3, 3, 4)) * [0, 0.05, -1.95, 2]
    assert [analysis.dormant_ratio(activations, tau) for tau in (0, 0.1)] == [0.25, 0.5]
    assert analysis.dormant_ratio(np.zeros((6, 4))) == 1


def test_measures_of_pairs():
    features, following = [[1, 2], [3, 4]], [[10, 0], [0, 10]]
    assert analysis.co_adaptation(features, following) == 25
    assert analysis.residual_features(features, following, [0, 1], 0.5).tolist() == [
        [-4, 2],
        [3, 4],
    ]
    assert analysis.policy_change([0, 1, 2, 3], [0, 1, 2, 0]) == 0.25


@pytest.mark.parametrize("matrix", [[[1, np.nan]], [[np.inf]], [1, 2], np.zeros((0, 3))])
def test_what_is_no_feature_matrix_is_refused(matrix):
    with pytest.raises(ValueError, match="matrix"):
        analysis.calculate_coherence(matrix)
