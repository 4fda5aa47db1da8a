"""How observations that are images become the input of a convolution."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from replay.errors import SettingError

_FEW_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """The range of the pixels, and the place of the channel axis. None is for unknown."""

    pixel_range: tuple[float, ...] | None = (0, 255)
    channels_first: bool | None = False

    def as_images(self, states: jax.Array, dtype: str, owner: str) -> jax.Array:
        """Images [B, H, W, C] in [0, 1], from states [B, *frame_shape, stack_size]."""
        shape = states.shape[1:-1]
        if len(shape) < 2:
            raise SettingError(
                f"{owner} needs images, not observations of {shape}. "
                "Bind the agent's network to @MLPNetwork, as dqn_cartpole.gin does."
            )
        if self.pixel_range is None:
            raise SettingError(
                f"{owner} scales pixels to [0, 1], and these {states.dtype} observations state no "
                "range. Bind create_agent.pixel_range = (low, high), or give the agent pixel_range."
            )
        if self.channels_first is None:
            raise SettingError(
                f"Observations of {shape} could have their channels first or last. Bind "
                "create_agent.channels_first = True or False, or give the agent channels_first."
            )
        if self.channels_first:
            states = jnp.moveaxis(states, 1, 3)
        low, high = self.pixel_range
        return (states.reshape(*states.shape[:3], -1).astype(dtype) - low) / (high - low)


BYTES = ImageFormat()  # Atari's format: uint8 pixels, with channels last.


def range_of(dtype: npt.DTypeLike) -> tuple[int, int] | None:
    """The range of pixels that their type implies."""
    return {"uint8": (0, 255), "bool": (0, 1)}.get(np.dtype(dtype).name)


def has_channels_first(shape: Sequence[int]) -> bool | None:
    """Whether observations are [C, H, W, ...] and not [H, W, ...]. None if it could be either."""
    if len(shape) < 3:
        return False
    first, second, third = shape[:3]
    if first == second or third == 1 or third <= _FEW_CHANNELS < first:
        return False
    if min(second, third) > _FEW_CHANNELS and (second == third or first <= _FEW_CHANNELS):
        return True
    return None
