"""Gin-configurable things whose annotations say which values they accept."""

import dataclasses
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import gin

from replay.errors import SettingError, suggestion
from replay.released_modules import released_name

_T = TypeVar("_T", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Range:
    wording: str
    low: float = -math.inf
    high: float = math.inf


Count = Annotated[int, Range("a whole number, 0 or more", 0)]
PositiveCount = Annotated[int, Range("a whole number, 1 or more", 1)]
Fraction = Annotated[float, Range("a number from 0 to 1", 0, 1)]
Share = Annotated[float, Range("a number above 0, and at most 1", math.ulp(0), 1)]
NonNegative = Annotated[float, Range("a number, 0 or more", 0)]
Positive = Annotated[float, Range("a number above 0", math.ulp(0))]
Decay = Annotated[float, Range("a number from 0 to below 1", 0, math.nextafter(1, 0))]
Number = Annotated[float, Range("a finite number")]


def configurable(name: str | None = None, *, fixed: Sequence[str] = ()) -> Callable[[_T], _T]:
    """Like `gin.configurable`, and checks the arguments. Those in `fixed` are no bindings."""

    def decorate(target: Any) -> Any:
        label = name or target.__name__
        if inspect.isfunction(target):
            target = _checking(label, target)
        else:
            target.__init__ = _checking(label, target.__init__)
        module = released_name(target.__module__)  # A gin name may start with it.
        return gin.configurable(label, module, denylist=list(fixed) or None)(target)

    return decorate


def _checking(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        values = {
            name: check(f"{label}.{name}", value, signature.parameters[name].annotation)
            for name, value in given.items()
        }
        return function(*list(values.values())[: len(args)], **{n: values[n] for n in kwargs})

    checked.__signature__ = signature  # type: ignore[attr-defined]  # gin reads defaults here.
    return checked


def check_fields(instance: Any) -> None:
    """Checks what a dataclass inherits from ours, whatever a user's subclass declares for it."""
    ours = [c for c in type(instance).__mro__[::-1] if c.__module__.startswith("agents.")]
    annotations = {n: a for parent in ours for n, a in inspect.get_annotations(parent).items()}
    for field in dataclasses.fields(instance):
        if (value := getattr(instance, field.name, field.default)) is not field.default:
            name = f"{type(instance).__name__}.{field.name}"
            object.__setattr__(
                instance, field.name, check(name, value, annotations.get(field.name))
            )


def check(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value`, with 1e6 made an int where one is due, or raises a `SettingError`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    hint = ""
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),):
        return None if value is None else check(name, value, arguments[0])
    if origin is Annotated:
        kind, bounds = arguments
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        in_range = is_number and math.isfinite(value) and bounds.low <= value <= bounds.high
        if in_range and kind(value) == value:
            return kind(value)
        wording = bounds.wording
    elif origin is Literal:
        if value in arguments:
            return value
        wording, hint = " or ".join(map(repr, arguments)), suggestion(str(value), arguments)
    elif origin is Callable:
        if callable(value):
            return value
        wording = "a reference such as @name, with no quotes or brackets"
    elif origin is Sequence and typing.get_origin(arguments[0]) is Callable:
        if isinstance(value, list | tuple) and all(map(callable, value)):
            return value
        wording = "a list of references, such as [@name]"
    elif annotation is bool:
        if value in (True, False):
            return bool(value)
        wording = "True or False"
    elif annotation is str:
        if isinstance(value, str):
            return value
        wording = "text in quotes"
    else:
        return value
    raise SettingError(f"{name} is {value!r}, and must be {wording}.{hint}")
