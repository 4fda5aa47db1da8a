"""Gin-configurable things whose annotations say which values they accept."""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import gin
import pydantic

from agents.changes import without_mark
from replay.errors import SettingError, suggestion

_T = TypeVar("_T", bound=Callable[..., Any])
_OUR_PACKAGES = ("agents.", "runner.")
_adapter = functools.cache(pydantic.TypeAdapter)
_WORDING: dict[Any, str] = {bool: "True or False", str: "text in quotes", type(None): "None"}
_WORDING |= {Callable: "a reference such as @name (no quotes or brackets)"}


def Range(wording: str, low: float | None = None, high: float | None = None) -> Any:
    """The inclusive bounds of an `Annotated` number, and how an error words them."""
    return pydantic.Field(description=wording, ge=low, le=high, allow_inf_nan=False)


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
        denied = [*fixed, *getattr(target, "_not_bindable", ())]
        return gin.configurable(label, denylist=denied or None)(target)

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
    ours = [c for c in type(instance).__mro__[::-1] if c.__module__.startswith(_OUR_PACKAGES)]
    annotations = {n: a for parent in ours for n, a in inspect.get_annotations(parent).items()}
    for field in dataclasses.fields(instance):
        if (value := getattr(instance, field.name, field.default)) is not field.default:
            name = f"{type(instance).__name__}.{field.name}"
            object.__setattr__(
                instance, field.name, check(name, value, annotations.get(field.name))
            )


def check(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value`, with 1e6 made an int where one is due, or raises a `SettingError`."""
    if not (wording := accepted(annotation := without_mark(annotation))):
        return value
    with contextlib.suppress(pydantic.ValidationError):
        valid = _adapter(annotation).validate_python(value)
        # Pydantic alone would also take '0.9' and True for numbers, and 'no' for False.
        if valid == value and isinstance(valid, bool) >= isinstance(value, bool):
            return valid
    hint = suggestion(str(value), re.findall("'(.*?)'", wording))
    raise SettingError(f"{name} is {value!r}, and must be {wording}.{hint}")


@functools.cache
def accepted(annotation: Any) -> str:
    """The values that `check` takes for an annotation, in words. Empty if it takes any."""
    annotation = without_mark(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(accepted, arguments)) if all(map(accepted, arguments)) else ""
    if origin is Annotated:
        return getattr(arguments[-1], "description", "")
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is Sequence and typing.get_origin(arguments[0]) is Callable:
        return "a list of references, such as [@name]"
    return _WORDING.get(origin or annotation, "")
