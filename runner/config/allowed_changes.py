"""When each setting of a stored run may change, as the marks of `agents.changes` state it."""

import inspect
import re
from collections.abc import Mapping

from flax import linen as nn

from agents import changes
from agents.agent import BaseAgent
from agents.changes import Changes
from runner.config import plan, registry  # noqa: F401, as `plan` registers the Runner's settings.


def of(setting: str, settings: Mapping[str, str]) -> Changes:
    """When `setting` may change in a run. `settings` are all the run's, as config.gin has them."""
    scope, owner, parameter = registry.split(setting)
    if not (found := registry.matches(owner)):
        return Changes.ON_FORK
    if (mark := _mark(found[0], parameter)) is not None:
        return mark
    target = registry.target(found[0])
    kinds = getattr(target, "__mro__", ())
    if BaseAgent in kinds:
        return Changes.ON_FORK
    others = {name: text for name, text in settings.items() if name != setting}
    reference = re.compile(rf"@{re.escape(setting.rpartition('.')[0])}(?![\w./])")
    if referrers := [name for name, text in others.items() if reference.search(text)]:
        return min(of(name, others) for name in referrers)
    # The user's own code calls it: it is a part of their network, or what their wrapper wraps.
    is_environment = not scope and target.__module__.startswith("runner.envs.")
    return Changes.NEVER if is_environment or nn.Module in kinds else Changes.ON_FORK


def on_resume() -> tuple[str, ...]:
    """The names of Levodopa's own settings that may change when a run is resumed."""
    owners = filter(None, map(registry.ours, registry.all_names()))
    return tuple(
        f"{owner.rpartition('.')[2]}.{parameter}"
        for owner in owners
        for parameter in registry.defaults(owner)
        if _mark(owner, parameter) is Changes.ON_RESUME
    )


def _mark(full_name: str, parameter: str) -> Changes | None:
    """A parameter's own mark. A subclass that declares it again without one keeps its parent's."""
    declared = registry.parameters(full_name).get(parameter)
    if declared and (mark := changes.mark_of(declared.annotation)) is not None:
        return mark
    target = registry.target(full_name)
    for parent in getattr(target, "__mro__", ()):
        if (mark := changes.mark_of(inspect.get_annotations(parent).get(parameter))) is not None:
            return mark
    return None
