"""`compute_episodic_return` on 1M rows, beside the same sums in a Python loop."""

from collections.abc import Iterator

import numpy as np

from benchmarks.common import Row, seconds, show, spread
from replay.batch import Batch
from replay.episodic_buffer import EpisodicBuffer
from replay.returns import compute_episodic_return

COUNT = 1_000_000


def rows() -> Iterator[Row]:
    rng, buffer = np.random.default_rng(0), EpisodicBuffer(COUNT)
    rewards, values, next_values = rng.normal(size=(3, COUNT))
    dones = rng.random(COUNT) < 0.005
    for reward, done in zip(rewards.tolist(), dones.tolist(), strict=True):
        buffer.add(Batch(obs=0, act=0, rew=reward, done=done))
    batch, indices = buffer.sample(0)

    def ours() -> np.ndarray:
        return compute_episodic_return(batch, buffer, indices, next_values, values)[1]

    def loop() -> np.ndarray:
        advantages, advantage = np.zeros(COUNT), 0.0
        for t in reversed(range(COUNT)):
            ahead = 0.0 if dones[t] else 0.99 * (next_values[t] + 0.95 * advantage)
            advantages[t] = advantage = rewards[t] + ahead - values[t]
        return advantages

    np.testing.assert_allclose(ours(), loop(), atol=1e-9)
    own, looped = np.transpose([(seconds(ours), seconds(loop)) for _ in range(5)])
    yield "Returns of 1M rows", f"{spread(own * 1e3, 0)} ms"
    yield "… a Python loop", f"{spread(looped * 1e3, 0)} ms; ratio {spread(looped / own, 1)}"


if __name__ == "__main__":
    show(rows())
