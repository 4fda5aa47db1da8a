"""Writes screens to an MP4 or a GIF."""

import contextlib
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from replay import storage
from replay.errors import SettingError, UserError
from runner.envs.factory import EnvFactory

_INSTALL = "Install Levodopa with its video extra: pip install '.[video]' in its folder."


def require_recordable(path: Path, envs: EnvFactory) -> None:
    """Fails now if the video would fail after the episodes have been played."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"--video is {path}, and must end in .mp4 or .gif.")
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UserError(f"An MP4 needs imageio-ffmpeg, and a GIF does not. {_INSTALL}")
    try:
        list(envs.screens(0, []))
    except gymnasium.error.DependencyNotInstalled:
        raise UserError(f"Drawing {envs.name} needs pygame. {_INSTALL}") from None


def write(path: Path, screens: Iterator[np.ndarray], per_second: float) -> None:
    """`screens` are uint8 [height, width, 3]."""
    first = next(screens)
    if path.suffix.lower() == ".gif":
        with storage.atomic_write(path) as file:
            rest = map(Image.fromarray, screens)
            options = {"save_all": True, "duration": 1000 / per_second, "loop": 0}
            Image.fromarray(first).save(file, "GIF", append_images=rest, **options)
        return

    import imageio_ffmpeg  # An optional dependency.

    path.parent.mkdir(parents=True, exist_ok=True)
    zoom = max(480 // len(first), 1)  # Players blur small videos.
    scale = f"scale=trunc(iw*{zoom}/2)*2:trunc(ih*{zoom}/2)*2:flags=neighbor"
    writer = imageio_ffmpeg.write_frames(
        str(path.resolve()),
        first.shape[1::-1],
        fps=per_second,
        macro_block_size=1,
        output_params=["-vf", scale],
    )
    with contextlib.closing(writer):
        writer.send(None)
        for screen in itertools.chain([first], screens):
            writer.send(np.ascontiguousarray(screen))
