"""When updates and copies to the target network fall due."""

from typing import NamedTuple

from agents.core.state import Clock

_NEVER = 2**62


class Schedule(NamedTuple):
    """All in agent steps over all environments. Where both are due, the updates come first."""

    warmup: int  # Nothing is due for so many steps after `start`.
    alignment: int  # The periods count from the last multiple of this in the warm-up.
    period: int  # Between the times that updates are due.
    draws: int  # From the store, each time.
    updates_per_draw: int
    copy_period: int | None  # None where the target network is never copied to.
    overlap: bool = False  # Updates run while the environments step, after the next actions.
    offline: bool = False  # The store is a dataset, which is never empty.
    start: int = 0  # The step at which the store was last empty.

    def from_step(self, start: int) -> "Schedule":
        return self if self.offline else self._replace(start=start)

    @property
    def _origin(self) -> int:
        return (self.start + self.warmup) // self.alignment * self.alignment

    def next_update(self, step: int) -> int:
        """The first step after `step` at which updates are due."""
        since_origin = max(step, self.start + self.warmup) - self._origin
        return self._origin + _next_multiple(since_origin, self.period)

    def updates_by(self, step: int) -> int:
        """The number of updates that are due from `start` up to `step`."""
        return max(step - self._origin, 0) // self.period * self.draws * self.updates_per_draw

    def clock(self, steps: int, done_by: int) -> Clock:
        """The clock after so many `steps`, when all that was due up to step `done_by` is done."""
        next_copy = _next_multiple(
            max(done_by, self.start + self.warmup), self.copy_period or _NEVER
        )
        return Clock(steps, self.next_update(done_by) - steps, next_copy - steps)


def _next_multiple(number: int, period: int) -> int:
    return (number // period + 1) * period
