import numpy as np
import pytest

from replay.batch import Batch
from replay.episodic_buffer import EpisodicBuffer
from replay.returns import compute_episodic_return


def stored(script, size=30):
    """* marks done, and † a done that is a truncation."""
    buffer = EpisodicBuffer(size)
    for word in script.split():
        info = {"TimeLimit.truncated": True} if "†" in word else {}
        reward = float(word.rstrip("*†"))
        buffer.add(Batch(obs=0, act=0, rew=reward, done=word[-1] in "*†", info=info))
    batch, indices = buffer.sample(0)
    return batch, buffer, indices


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("0* 1 2 3* 4 5† 6 7*", [0, 1.23, 2.3, 3, 4.5, 5, 6.7, 7]),
        ("7 6* 1 2* 3 4* 5", [7.6, 6, 1.2, 2, 3.4, 4, 5]),
        ("7 6* 1 2* 3 4 5*", [7.6, 6, 1.2, 2, 3.45, 4.5, 5]),
        ("", []),
    ],
)
def test_without_values(script, expected):
    returns, _ = compute_episodic_return(*stored(script), gamma=0.1, gae_lambda=1)
    np.testing.assert_allclose(returns, expected)


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        ("*", [454.8344, 376.1143, 291.298, 200, 464.5610, 383.1085, 295.387, 201]),
        ("†", [454.0109, 375.2386, 290.3669, 199.01, 462.9138, 381.3571, 293.5248, 199.02]),
    ],
)
def test_with_values(mark, expected):
    script = f"101 102 103 200{mark} 104 105 106 201{mark} 107 108 109 202*"
    returns, _ = compute_episodic_return(*stored(script), [2, 3, 4, -1, 5, 6, 7, -2, 8, 9, 10, -3])
    np.testing.assert_allclose(returns, [*expected, 474.2876, 390.1027, 299.476, 202], atol=1e-4)


def test_values_are_needed_unless_lambda_is_one():
    with pytest.raises(AssertionError):
        compute_episodic_return(*stored("1 2*"))
    with pytest.raises(ValueError, match="v_s_ has 1 values, for 2 rows"):
        compute_episodic_return(*stored("1 2*"), [1.0])


@pytest.mark.parametrize("length", [*range(1, 18), 29, 30, 47])
def test_it_agrees_with_the_sum_that_defines_it(length):
    rng = np.random.default_rng(length)
    words = [f"{rng.normal()}{rng.choice(['', '', '', '', '*', '†'])}" for _ in range(length)]
    batch, buffer, indices = stored(" ".join(words))
    words = words[-len(indices) :]
    following, values = rng.normal(size=(2, len(words)))
    errors = batch.rew + 0.9 * following * [word[-1] != "*" for word in words] - values
    expected = []
    for start in range(len(words)):
        stop = next((t for t in range(start, len(words)) if words[t][-1] in "*†"), len(words) - 1)
        expected.append(sum(0.72 ** (t - start) * errors[t] for t in range(start, stop + 1)))
    returns, advantages = compute_episodic_return(
        batch, buffer, indices, following, values, 0.9, 0.8
    )
    np.testing.assert_allclose([advantages, returns], [expected, expected + values])
