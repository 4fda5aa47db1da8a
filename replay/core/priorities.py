"""From losses to priorities, and from priorities to importance weights (Schaul et al. 2016)."""

import dataclasses

import numpy as np
import numpy.typing as npt

from replay.errors import SettingError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PriorityRule:
    """The defaults are Rainbow's: no clip, and a constant beta."""

    alpha: float = 0.5
    epsilon: float = 1e-10
    clip: float | None = None
    beta: float = 0.5
    beta_period: int | None = None  # Beta rises to 1 over this many steps.

    def priorities(self, losses: npt.ArrayLike) -> np.ndarray:
        """(min(|loss|, clip) + epsilon) ** alpha."""
        sizes = np.abs(np.asarray(losses, np.float64))
        if self.clip is not None:
            sizes = np.minimum(sizes, self.clip)
        if not np.isfinite(sizes).all():
            raise SettingError(
                "A loss is NaN or infinite, so it has no priority. "
                "Training has diverged: try a smaller learning rate."
            )
        return (sizes + self.epsilon) ** self.alpha

    def beta_at(self, step: int) -> float:
        progress = min(step / self.beta_period, 1.0) if self.beta_period else 0.0
        return self.beta + (1.0 - self.beta) * progress

    def weights(self, priorities: np.ndarray, step: int) -> np.ndarray:
        """priority ** -beta, over the largest in the batch [B]."""
        return (priorities / priorities.min()) ** -self.beta_at(step)
