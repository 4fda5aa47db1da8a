"""ReDo, which recycles dormant units."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

from agents.interventions.layers import NAMING, next_layers
from agents.interventions.optimizer_state import reinitialised
from agents.protocols import LearnerState, Occasion
from agents.settings import NonNegative, PositiveCount, configurable
from replay.disk.storage import Tree
from replay.errors import SettingError


def dormant_units(activations: npt.ArrayLike, tau: float) -> np.ndarray:
    """Marks the units [units] whose mean |activation| is at most `tau` times the layer's mean."""
    sizes = np.abs(np.asarray(activations, np.float64))
    scores = sizes.reshape(-1, sizes.shape[-1]).mean(axis=0)
    return scores <= tau * scores.mean()


@configurable()
@dataclasses.dataclass(frozen=True)
class ReDo:
    """ReDo (Sokar et al. 2023) recycles dormant units.

    It draws their incoming weights afresh, and zeroes their outgoing weights.
    """

    period: PositiveCount = 1_000
    tau: NonNegative = 0.1  # A unit is dormant at or below this share of its layer's mean activity.
    batch_size: PositiveCount = 64  # The number of states on which dormancy is measured.
    # Keep Adam's count of steps, as Dopamine does. The next steps are then 3 to 6.5 times larger.
    keep_adam_count: bool = False

    def __call__(self, state: LearnerState, occasion: Occasion) -> LearnerState:
        output = occasion.forward(state.params, occasion.sample(self.batch_size).states)
        layers = list(output.activations)
        dormant = {name: dormant_units(output.activations[name], self.tau) for name in layers}
        incoming, outgoing = (
            jax.tree.map(lambda w: np.zeros(w.shape, bool), state.params) for _ in range(2)
        )
        for name, units in dormant.items():
            following = next_layers(occasion.network, name, layers, list(state.params))
            _require_chain(state.params, name, following, len(units))
            for mask in jax.tree.leaves([incoming[name], incoming.get(f"{name}_norm")]):
                mask[..., units] = True
            for mask in jax.tree.leaves([outgoing[each] for each in following]):
                if mask.ndim > 1:  # After a convolution, a dense layer has a row for each place.
                    mask[..., np.tile(units, mask.shape[-2] // len(units)), :] = True

        fresh = occasion.fresh_params()
        for name in layers:
            if "bias" in fresh[name]:
                fresh[name]["bias"] = np.zeros_like(fresh[name]["bias"])
        params = jax.tree.map(
            lambda w, new, is_in, is_out: np.where(is_out, 0, np.where(is_in, new, w)),
            *(state.params, fresh, incoming, outgoing),
        )
        count = sum(int(units.sum()) for units in dormant.values())
        occasion.memory["recycled_units"] = occasion.memory.get("recycled_units", 0) + count
        changed = jax.tree.map(np.logical_or, incoming, outgoing)
        return reinitialised(
            state._replace(params=params), changed, occasion, keep_counts=self.keep_adam_count
        )


def _require_chain(params: Tree, layer: str, following: Sequence[str], units: int) -> None:
    own, *kernels = (params.get(name, {}).get("kernel") for name in (layer, *following))
    fits = own is not None and own.shape[-1] == units and kernels
    if not fits or any(kernel is None or kernel.shape[-2] % units for kernel in kernels):
        raise SettingError(f"ReDo cannot find the weights into and out of {layer}. {NAMING}")
