"""Random changes to a batch of images, made on the device before the loss sees them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from agents.networks.images import has_channels_first
from agents.settings import Count, NonNegative, configurable
from replay.errors import SettingError

# From states [B, H, W, ...] and a key to states of that shape, on the pixels' own scale.
Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


@configurable(fixed=("states", "key"))
def shift_and_intensity(
    states: jax.Array, key: jax.Array, padding: Count = 4, intensity: NonNegative = 0.05
) -> jax.Array:
    """DrQ's augmentation (Kostrikov et al. 2020), with one draw for all the frames of a state.

    A state moves by -`padding` to `padding` - 1 pixels on each axis, and repeats its edge. It is
    then multiplied by 1 + `intensity` times a standard normal that is clipped to ±2.
    """
    shift_key, intensity_key = jax.random.split(key)
    shifts = jax.random.randint(shift_key, (len(states), 2), -padding, padding)
    gains = 1 + intensity * jax.random.normal(intensity_key, (len(states),)).clip(-2, 2)

    def change(image: jax.Array, shift: jax.Array, gain: jax.Array) -> jax.Array:
        for axis in (0, 1):
            image = jnp.take(image, jnp.arange(image.shape[axis]) + shift[axis], axis, mode="clip")
        return gain * image

    return jax.vmap(change)(states, shifts, gains)


def of_images(
    augmentation: Augmentation, states: Any, key: jax.Array, channels_first: bool | None, owner: str
) -> Any:
    """Applies an augmentation to each array of images in a pytree of states."""

    def changed(part: jax.Array) -> jax.Array:
        if part.ndim < 4:
            return part
        if channels_first or (channels_first is None and has_channels_first(part.shape[1:-1])):
            return jnp.moveaxis(augmentation(jnp.moveaxis(part, 1, 3), key), 3, 1)
        return augmentation(part, key)

    shapes = [part.shape[1:-1] for part in jax.tree.leaves(states)]
    if max(map(len, shapes)) < 2:
        raise SettingError(f"{owner}.augmentation needs images, not observations of {shapes[0]}.")
    return jax.tree.map(changed, states)
