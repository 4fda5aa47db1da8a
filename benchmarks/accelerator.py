"""Presets as shipped on a GPU, with each replay location, beside their bare emulators."""

import argparse
import gc
from collections.abc import Iterator, Sequence

from agents import ReplayAgent
from benchmarks.common import BareEmulators, Row, Training, beside_bare, bound_agent, show
from runner.run_experiment import load_gin_configs

PRESETS = ("dqn", "rainbow", "rainbow_fast", "pqn", "btr")
LOCATIONS = ("device", "host")


def rows(
    presets: Sequence[str] = PRESETS,
    locations: Sequence[str] = LOCATIONS,
    bindings: Sequence[str] = (),
    seconds: float = 5,
) -> Iterator[Row]:
    for preset in presets:
        load_gin_configs(f"{preset}.gin", bindings)
        for location in locations if issubclass(bound_agent(), ReplayAgent) else ("device",):
            gc.collect()  # Or the last preset's ring would still be on the GPU.
            ours = Training(f"{preset}.gin", f"Runner.replay_location = '{location}'", *bindings)
            ours.compile()
            cycle = max(ours.agent.update_schedule().period, ours.num_envs)
            cycles = 2
            while (rate := ours.play(cycles * cycle)) * seconds / 8 > cycles * cycle:
                cycles *= 4  # Chunks start short, so the first rates are too low.
            steps = max(round(seconds * rate / cycle), 1) * cycle
            figure = beside_bare(ours, BareEmulators(ours.num_envs), steps, turns=3)
            yield f"`{preset}.gin`, batches on the {location}", figure
            del ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--location", choices=LOCATIONS, action="append")
    parser.add_argument("--gin_bindings", action="append", default=[])
    parser.add_argument("--seconds", type=float, default=5, help="of each of the three turns")
    flags = parser.parse_args()
    show(rows(flags.presets, flags.location or LOCATIONS, flags.gin_bindings, flags.seconds))
