"""Each preset's training steps/s on Pong, past its warm-up. Arguments name some of them."""

import sys
from collections.abc import Iterator

from benchmarks.common import Row, Training, show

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
        yield f"{preset}.gin", f"{training.play(STEPS[preset]):.0f} steps/s"


if __name__ == "__main__":
    show(rows(sys.argv[1:] or list(STEPS)))
