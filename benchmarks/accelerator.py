"""Presets as shipped on a GPU, with each replay location, beside their bare emulators."""

import gc
from collections.abc import Iterator

from benchmarks.common import BareEmulators, Row, Training, beside_bare, show

PRESETS = ("dqn", "rainbow", "rainbow_fast", "pqn", "btr")


def rows(seconds: float = 5) -> Iterator[Row]:
    for preset in PRESETS:
        for location in ("device",) if preset == "pqn" else ("device", "host"):
            gc.collect()  # Or the last preset's ring would still be on the card.
            ours = Training(f"{preset}.gin", f"Runner.replay_location = '{location}'")
            ours.compile()
            cycle = max(ours.agent.update_schedule().period, ours.num_envs)
            cycles = max(round(seconds * ours.play(4 * cycle) / cycle), 1)
            figure = beside_bare(ours, BareEmulators(ours.num_envs), cycles * cycle, turns=3)
            yield f"`{preset}.gin`, batches on the {location}", figure
            del ours


if __name__ == "__main__":
    show(rows())
