"""The configurables that gin knows, and their parameters. Gin has no public functions for this."""

import inspect
from typing import Any

from gin import config

MACRO, CONSTANT = "gin.macro", "gin.constant"
OUR_PACKAGES = ("runner", "agents", "replay")

constants = config._CONSTANTS


def matches(name: str) -> list[str]:
    """The full names of the configurables that `name` could mean."""
    return list(config._REGISTRY.matching_selectors(name))


def ours(name: str) -> str | None:
    """The full name of Levodopa's own configurable of that name, or None if it has none."""
    return next((n for n in matches(name) if n.split(".")[0] in OUR_PACKAGES), None)


def short_name(full_name: str) -> str:
    """The shortest name that means only this configurable."""
    return str(config._REGISTRY.minimal_selector(full_name))


def full_names() -> list[str]:
    """The full names of all configurables but gin's own."""
    return [name for name, _ in config._REGISTRY.items() if not name.startswith("gin.")]


def all_names() -> list[str]:
    """The short names of all configurables but gin's own."""
    return list(map(short_name, full_names()))


def name_of(value: Any) -> str | None:
    """The short name of a configurable function or class, or None for anything else."""
    entries = config._REGISTRY.items()
    return next(
        (short_name(n) for n, c in entries if value is c.wrapper or value is c.wrapped), None
    )


def target(full_name: str) -> Any:
    """The function or class that was made configurable."""
    return config._REGISTRY[full_name].wrapped


def lineage(full_name: str) -> list[str]:
    """The full names of a configurable and of its configurable base classes, nearest first."""
    parents = filter(None, map(name_of, getattr(target(full_name), "__mro__", ())[1:]))
    return [full_name, *(matches(parent)[0] for parent in parents)]


def defaults(full_name: str) -> dict[str, Any]:
    """Every parameter that can be bound, with `inspect.Parameter.empty` where it has no default."""
    entry = config._REGISTRY[full_name]
    return {
        name: parameter.default
        for name, parameter in parameters(full_name).items()
        if name not in (entry.denylist or ()) and name in (entry.allowlist or [name])
    }


def required(full_name: str) -> list[str]:
    """The parameters that have no default."""
    return [name for name, p in parameters(full_name).items() if p.default is p.empty]


def parameters(full_name: str) -> dict[str, inspect.Parameter]:
    """A configurable's named parameters, whether or not they can be bound."""
    found = target(full_name)
    signature = inspect.signature(found.__init__ if inspect.isclass(found) else found)
    return {
        name: p
        for name, p in signature.parameters.items()
        if name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def inherits_bindings(full_name: str) -> bool:
    """Whether it is a subclass that keeps a configurable parent's constructor, and its settings."""
    own, *parents = (inspect.unwrap(target(name).__init__) for name in lineage(full_name))
    return own in parents


def split(setting: str) -> tuple[str, str, str]:
    """The scope, the configurable and the parameter in a name such as "eval/Runner.seed"."""
    scope, _, rest = setting.rpartition("/")
    owner, _, parameter = rest.rpartition(".")
    return scope, owner, parameter
