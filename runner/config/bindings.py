"""Reads and changes what is bound in gin. The rest of the runner goes through this module."""

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

import gin

from agents.backend import gin_state
from runner.config import registry

bound = gin_state.bound
used: gin_state.Table = gin.config._OPERATIVE_CONFIG  # For the configurables called so far.


@dataclasses.dataclass
class Origin:
    """Where the current bindings came from."""

    preset: str | None = None  # The loaded files' names, which label the run in figures.
    # Each imported module, and the folder that it was found in if it is not installed.
    imports: dict[str, str | None] = dataclasses.field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # Dopamine's bindings that mean nothing here.
    # (scope, full name, parameter) -> the packaged file that bound it last, and the value.
    from_presets: dict[tuple[str, str, str], tuple[str, Any]] = dataclasses.field(
        default_factory=dict
    )
    stored_runs: tuple[Path, ...] = ()  # The runs whose settings were loaded.
    trust_code: bool = False  # Whether the user allows those runs to bring code of their own.
    # (scope, "Agent" or "Network", parameter) -> the value that is bound for all subclasses.
    on_bases: dict[tuple[str, str, str], Any] = dataclasses.field(default_factory=dict)
    # (scope, full name, parameter) -> the base class that it was inherited from, and the value.
    handed_down: dict[tuple[str, str, str], tuple[str, Any]] = dataclasses.field(
        default_factory=dict
    )

    def copy(self) -> "Origin":
        tables = {name: dict(v) for name, v in vars(self).items() if isinstance(v, dict)}
        return dataclasses.replace(self, **tables)  # type: ignore[arg-type]


origin = Origin()


class Snapshot(gin_state.Snapshot):
    """A copy of gin's bindings as they are now, and of their `origin`."""

    def __init__(self) -> None:
        super().__init__()
        self._origin = origin.copy()

    def _apply(self) -> None:
        super()._apply()
        vars(origin).update(vars(self._origin.copy()))


def temporary() -> contextlib.AbstractContextManager[None]:
    """A block whose changes to the bindings are undone when it ends."""
    return Snapshot().in_force()


def clear(new_origin: Origin) -> None:
    """Removes every binding, before those of `new_origin` are made."""
    gin.clear_config()
    gin.enter_interactive_mode()  # A notebook cell may define a configurable a second time.
    vars(origin).update(vars(new_origin))


def bind(setting: str, value: Any) -> None:
    gin.bind_parameter(setting, value)


def unbind(setting: str) -> None:
    scope, owner, parameter = registry.split(setting)
    bound.get((scope, registry.matches(owner)[0]), {}).pop(parameter, None)


def of(owner: Any) -> dict[str, Any]:
    """What is bound to a configurable, or to its name. A reference stays a reference."""
    return dict(gin.get_bindings(owner, resolve_references=False))


def value(owner: Any, parameter: str, default: Any = None) -> Any:
    """The value that a configurable would be given for one parameter, or `default`."""
    found = of(owner)
    return copy.deepcopy(found[parameter]) if parameter in found else default  # Gin resolves here.


def names() -> list[str]:
    """The name of every binding, without its scope."""
    return [f"{registry.short_name(n)}.{p}" for (_, n), values in bound.items() for p in values]


def is_bound(setting: str) -> bool:
    """Whether a binding reaches the setting: its own, an outer scope's or a base class's."""
    scope, owner, parameter = registry.split(setting)
    full_name = registry.matches(owner)[0]
    owners = registry.lineage(full_name) if registry.inherits_bindings(full_name) else [full_name]
    return any(parameter in of(f"{scope}/{name}".lstrip("/")) for name in owners)


def preset_of(setting: str) -> str | None:
    """The packaged file that gave the setting its value, or None if no such file did."""
    scope, owner, parameter = registry.split(setting)
    scopes, full_name = scope.split("/"), registry.matches(owner)[0]
    for depth in range(len(scopes), -1, -1):  # The innermost scope that binds it decides.
        key = "/".join(scopes[:depth]), full_name
        if parameter in bound.get(key, {}):
            preset, given = origin.from_presets.get((*key, parameter), (None, None))
            return preset if bound[key][parameter] is given else None
    return None
