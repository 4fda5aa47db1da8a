"""The limit on any GPU: training with a network that costs nothing, beside bare emulators."""

from collections.abc import Iterator

from benchmarks.common import BareEmulators, Row, Training, beside_bare, show

FRAME_SIZE = 8
TINY = [
    f"create_atari_environment.frame_size = {FRAME_SIZE}",
    "RainbowNetwork.convolutions = [(2, 8, 8)]",
    "RainbowNetwork.hidden_units = 4",
    "RainbowNetwork.compute_dtype = 'float32'",
    "RainbowAgent.num_atoms = 2",
]
STEPS = {"rainbow": 6_000, "rainbow_fast": 12_800}


def rows() -> Iterator[Row]:
    for preset, steps in STEPS.items():
        for location in ("device", "host"):
            ours = Training(f"{preset}.gin", *TINY, f"Runner.replay_location = '{location}'")
            ours.compile()
            ours.play(steps // 4)
            figure = beside_bare(ours, BareEmulators(ours.num_envs, FRAME_SIZE), steps)
            yield f"`{preset}.gin` with a tiny network, replay on the {location}", figure


if __name__ == "__main__":
    show(rows())
