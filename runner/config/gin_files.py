"""Gives gin the bindings that `gin_statements` has read. Every error names the file and line."""

from collections.abc import Callable, Sequence
from typing import Any

import gin

from replay.errors import SettingError, suggestion
from runner.config import bindings, gin_statements, inheritance, registry
from runner.config.gin_statements import Binding, Macro, Reference, located, replace_names

Hint = Callable[[str], str]  # Advice on a name that nothing has, or "".


def bind_all(statements: Sequence[Binding], hint: Hint = lambda name: "") -> None:
    macros = [binding.name for binding in statements if not binding.parameter]
    for binding in statements:
        with located(binding.where):
            _bind(binding, macros, hint)
    inheritance.hand_down()


def _bind(binding: Binding, macros: list[str], hint: Hint) -> None:
    value = replace_names(binding.value, lambda name: _reference(name, macros, binding.where, hint))
    if not binding.parameter:
        gin.bind_parameter((binding.name, registry.MACRO, "value"), value)
        return
    is_base, parameter = inheritance.is_base(binding.owner), binding.parameter
    full_name = binding.owner if is_base else _full_name(binding.owner, hint)
    key = (binding.scope, full_name, parameter)
    bindings.origin.from_presets.pop(key, None)
    bindings.origin.handed_down.pop(key, None)
    if binding.file and binding.file.resolve().is_relative_to(gin_statements.PACKAGED_CONFIGS):
        bindings.origin.from_presets[key] = (binding.file.name, value)
    if is_base:
        inheritance.bind_to_base(*key, value)
        return
    try:
        gin.bind_parameter(key, value)
    except ValueError:
        nearest = _nearest_setting(full_name, parameter)
        raise SettingError(f"There is no setting {binding.owner}.{parameter}.{nearest}") from None


class _Reference(gin.config.ConfigurableReference):
    """`@name` or `@name()`. It explains a call that lacks its arguments."""

    def __init__(self, reference: Reference, where: str) -> None:
        super().__init__(reference.name, reference.evaluate)
        self._where = where

    def __deepcopy__(self, memo: Any) -> Any:  # Gin makes the call here.
        try:
            return super().__deepcopy__(memo)
        except TypeError:
            bound = bindings.of(self.scoped_selector)
            required = registry.required(self.configurable.selector)
            if not (missing := [name for name in required if name not in bound]):
                raise
        raise SettingError(
            f"{self._where}: {self} calls {self.selector} without {', '.join(missing)}. "
            f"Write @{self.scoped_selector} without brackets, or bind what it lacks."
        )


def _reference(name: Reference | Macro, macros: list[str], where: str, hint: Hint) -> Any:
    if isinstance(name, Reference):
        _full_name(name.name.rsplit("/", 1)[-1], hint)
        return _Reference(name, where)
    reference = gin.config.ParserDelegate().macro(name.name)
    if reference.configurable.selector == registry.MACRO and name.name not in macros:
        raise SettingError(f"{name} is never defined.{suggestion(name.name, macros)}")
    return reference


def _nearest_setting(full_name: str, parameter: str) -> str:
    owners = [
        registry.short_name(name)
        for name in registry.full_names()
        if parameter in registry.defaults(name) and not registry.inherits_bindings(name)
    ]
    if owners:
        return f" Did you mean {' or '.join(f'{owner}.{parameter}' for owner in owners)}?"
    known = registry.defaults(full_name)
    return suggestion(parameter, known) or f" It has {', '.join(known) or 'none'}."


def _full_name(name: str, hint: Hint) -> str:
    matches = registry.matches(name)
    if len(matches) > 1:
        raise SettingError(f"{name} could be {' or '.join(matches)}. Write more of its name.")
    if not matches:
        advice = hint(name) or suggestion(name.rsplit(".", 1)[-1], registry.all_names())
        raise SettingError(
            f"Nothing is called {name}.{advice or ' If it is yours, import its module.'}"
        )
    return matches[0]
