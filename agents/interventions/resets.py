"""Resets of the last layers, with shrink and perturb for the others."""

import dataclasses
import glob
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from agents.interventions.layers import NAMING, next_layers
from agents.interventions.optimizer_state import reinitialised
from agents.networks.base import is_head
from agents.networks.bound import AUXILIARY, is_within, require_layers
from agents.protocols import LearnerState, Occasion
from agents.settings import Count, Fraction, PositiveCount, check, configurable
from replay.errors import SettingError


@configurable()
@dataclasses.dataclass(frozen=True)
class Resets:
    """Starts the last layers afresh (Nikishin et al. 2022), and moves the others `perturb` of the
    way to fresh weights (Ash and Adams 2020). Layers side by side count as one.

    The reset layers get the optimizer's initial state. An Adam with one count restarts whole.
    """

    period: PositiveCount = 5_000_000
    num_layers: Count = 2  # The number of layers to reset, counted back from the head.
    perturb: Fraction = 0.2  # The share of the way to fresh weights that the other layers move.
    # In place of num_layers: how far each layer moves, as in {'conv_*': 0.5, '*': 1.0}. The first
    # pattern that fits counts, and `perturb` is for the others.
    by_layer: Mapping[str, float] | None = None
    reset_target: bool = False  # The target network moves likewise, to a draw of its own.
    offset: Count = 0  # Each reset comes this many steps after a multiple of the period.
    recover_by: PositiveCount | None = None  # No reset comes less than a period before this step.

    restarts_annealing = True

    @property
    def last_step(self) -> float:
        return self.recover_by - self.period if self.recover_by else math.inf

    def __call__(self, state: LearnerState, occasion: Occasion) -> LearnerState:
        by_layer = self.by_layer
        if by_layer is None:
            by_layer = dict.fromkeys(self._last_layers(state, occasion), 1.0)
        elif isinstance(by_layer, Mapping):
            require_layers(state.params, by_layer, "Resets.by_layer")
            for pattern, share in by_layer.items():
                check(f"Resets.by_layer[{pattern!r}]", share, Fraction)
        else:
            raise SettingError(f"Resets.by_layer is {by_layer!r}, and must be like {{'head': 1}}.")

        def named_share(path: tuple[Any, ...]) -> float | None:
            return next((s for pattern, s in by_layer.items() if is_within(path, pattern)), None)

        def moved(path: tuple[Any, ...], weights: np.ndarray, fresh: np.ndarray) -> np.ndarray:
            if (share := named_share(path)) == 1:
                return fresh
            return weights + (self.perturb if share is None else share) * (fresh - weights)

        changed = jax.tree.map_with_path(lambda path, _: named_share(path) == 1, state.params)
        params, target_params = state.params, state.target_params
        params = jax.tree.map_with_path(moved, params, occasion.fresh_params())
        if self.reset_target and target_params:
            target_params = jax.tree.map_with_path(moved, target_params, occasion.fresh_params())
        occasion.memory["count"] = occasion.memory.get("count", 0) + 1
        state = state._replace(params=params, target_params=target_params)
        return reinitialised(state, changed, occasion)

    def _last_layers(self, state: LearnerState, occasion: Occasion) -> list[str]:
        """Patterns for the layers to reset. An auxiliary loss's weights count as heads."""
        hidden = occasion.forward(state.params, occasion.sample(1).states).activations
        heads = [name for name in state.params if is_head(name)]
        if not heads or not set(hidden) <= set(state.params):
            raise SettingError(f"Resets cannot find the network's layers. {NAMING}")
        feeds = {name: next_layers(occasion.network, name, list(hidden), heads) for name in hidden}
        last = [name for name in hidden if set(feeds[name]) <= set(heads)]  # Side by side.
        earlier = ([name] for name in reversed(list(hidden)) if name not in last)
        layers = [[*heads, AUXILIARY], last, *earlier][: self.num_layers]
        names = (name + part for group in layers for name in group for part in ("", "_norm"))
        return list(map(glob.escape, names))
