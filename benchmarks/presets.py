"""Each preset's training steps/s on Pong, past its warm-up."""

import argparse
import re
from collections.abc import Iterator

import numpy as np

from benchmarks.common import Row, Training, in_new_process, show, spread

# Whole cycles of acting and updating, for about five seconds on two cores.
STEPS = {
    **dict.fromkeys(["dqn", "dqn_nature", "c51", "rainbow", "quantile", "full_rainbow"], 300),
    **{"iqn": 60, "munchausen_iqn": 60, "der": 60, "btr": 64, "rainbow_fast": 256},
    **{"pqn": 4096, "ppo": 1024},
}


def rows(presets: list[str]) -> Iterator[Row]:
    for preset in presets:
        training = Training(f"{preset}.gin")
        training.compile()
        yield f"{preset}.gin", f"{training.play(STEPS[preset]):.2f} steps/s"


def rows_beside(presets: list[str], checkout: str) -> Iterator[Row]:
    def measure(preset: str, folder: str) -> tuple[float, float]:
        child = in_new_process("-m", "benchmarks.presets", preset, cwd=folder)
        return float(re.findall(r"([\d.]+) steps/s", child.output)[0]), child.peak_bytes / 1e6

    for preset in presets:
        turns = [[measure(preset, folder) for folder in (".", checkout)] for _ in range(3)]
        (speed, other_speed), (peak, other_peak) = np.transpose(turns)
        yield (
            f"{preset}.gin",
            f"{np.median(speed):.1f} steps/s, ratio {spread(speed / other_speed)}; "
            f"peak {np.median(peak):,.0f} MB, ratio {spread(peak / other_peak)}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(STEPS))
    parser.add_argument("--beside", help="a checkout of another release, to alternate with")
    flags = parser.parse_args()
    show(rows_beside(flags.presets, flags.beside) if flags.beside else rows(flags.presets))
