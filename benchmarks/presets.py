"""Each preset's training steps/s on Pong, past its warm-up, and its peak memory."""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.common import Row, in_new_process, show, spread

# Whole cycles of acting and updating, for about five seconds on two cores.
STEPS = {
    **dict.fromkeys(["dqn", "dqn_nature", "c51", "rainbow", "quantile", "full_rainbow"], 300),
    **{"iqn": 60, "munchausen_iqn": 60, "der": 60, "btr": 64, "rainbow_fast": 256},
    **{"pqn": 4096, "ppo": 1024},
}
TURNS = 3
_PLAY = """
import sys
from benchmarks.common import Training
training = Training(sys.argv[1] + ".gin")
training.compile()
print(training.play(int(sys.argv[2])))
"""


def measure(preset: str, checkout: str) -> tuple[float, float]:
    """Steps/s and peak MB, with that folder's code."""
    child = in_new_process("-c", _PLAY, preset, STEPS[preset], cwd=checkout)
    return float(child.output.split()[-1]), child.peak_bytes / 1e6


def rows(presets: list[str], beside: str | None = None) -> Iterator[Row]:
    checkouts = [".", beside] if beside else ["."]
    for preset in presets:
        turns = [[measure(preset, checkout) for checkout in checkouts] for _ in range(TURNS)]
        for unit, (own, *others) in zip(("steps/s", "peak MB"), np.transpose(turns), strict=True):
            ratios = [f"ratio {spread(own / other)}" for other in others]
            yield f"`{preset}.gin`, {unit}", "; ".join([spread(own, 1), *ratios])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(STEPS))
    parser.add_argument("--beside", help="a checkout of another release, to alternate with")
    flags = parser.parse_args()
    show(rows(flags.presets, flags.beside))
