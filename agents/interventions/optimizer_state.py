"""The optimizer's state for weights that an intervention has started afresh."""

from typing import Any

import jax
import numpy as np

from agents.optimizers import with_weight_counts
from agents.protocols import LearnerState, Occasion
from replay.disk.storage import Tree


def reinitialised(
    state: LearnerState, changed: Tree, occasion: Occasion, *, keep_counts: bool = False
) -> LearnerState:
    """Gives the weights that `changed` marks the state that the optimizer's `init` gives them.

    `changed` has a mask, or one bool, for each array of weights. Adam corrects its moments by a
    count of steps, which must restart with them. Where only some weights of an array changed,
    our Adam gets a count for each weight. An Adam that is left with one count restarts whole.
    """
    masks = dict(jax.tree.leaves_with_path(changed))
    if not any(map(np.any, masks.values())):
        return state
    old, fresh = state.optimizer_state, occasion.optimizer.init(state.params)
    counted = with_weight_counts(old)
    is_partial = any(np.any(mask) != np.all(mask) for mask in masks.values())
    is_counted = jax.tree.map(np.shape, counted) == jax.tree.map(np.shape, old)
    if is_counted or (is_partial and not keep_counts):
        old, fresh = counted, with_weight_counts(fresh)
    shapes = {path: np.shape(weights) for path, weights in jax.tree.leaves_with_path(state.params)}

    def chosen(path: tuple[Any, ...], old: Any, fresh: Any) -> Any:
        if _shares_a_count(old):
            if keep_counts:
                return jax.tree.map_with_path(chosen, old, fresh)
            return jax.tree.map(np.array, fresh)
        # An entry that belongs to an array of weights lies under that array's own path.
        owner = next((path[i:] for i in range(len(path)) if path[i:] in masks), None)
        if owner is None or (keep_counts and old.dtype.kind == "i"):
            return old
        mask = masks[owner] if np.shape(old) == shapes[owner] else np.any(masks[owner])
        return np.where(mask, fresh, old)

    return state._replace(
        optimizer_state=jax.tree.map_with_path(chosen, old, fresh, is_leaf=_shares_a_count)
    )


def _shares_a_count(node: Any) -> bool:
    """Whether `node` is the state of an Adam with one count. A schedule's state is not."""
    is_adam = {"count", "nu"} <= set(getattr(node, "_fields", ()))
    return is_adam and hasattr(node.count, "shape")
