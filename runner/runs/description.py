"""The entries of run.json that other code relies on. Reading a run checks them."""

from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from replay.disk.storage import Tree

_SettingName = Annotated[str, pydantic.Field(pattern=r"\.")]
_Dtype: Any = Literal[*(name for name in np.sctypeDict if isinstance(name, str))]


class _Protocol(pydantic.BaseModel):
    game: str


class _Observation(pydantic.BaseModel, extra="forbid"):
    """One array, or a dictionary or a list of parts."""

    observation_shape: list[pydantic.PositiveInt] | None = None
    observation_dtype: _Dtype | None = None
    observation_parts: "dict[str, _Observation] | list[_Observation] | None" = None

    @pydantic.model_validator(mode="after")
    def _is_array_or_parts(self) -> Self:
        is_array = self.observation_shape is not None and self.observation_dtype is not None
        if is_array == bool(self.observation_parts):
            raise ValueError("it needs observation_shape and observation_dtype, or else parts")
        return self


class _Spaces(_Observation):
    num_actions: pydantic.PositiveInt | None = None
    # A Box's lows and highs, with None where it has no bound.
    action_bounds: Annotated[list[Any], pydantic.Field(min_length=2, max_length=2)] | None = None

    @pydantic.model_validator(mode="after")
    def _has_actions(self) -> Self:
        if (self.num_actions is None) == (self.action_bounds is None):
            raise ValueError("it needs num_actions, or else action_bounds")
        return self


class _Fork(pydantic.BaseModel):
    parent: str
    iteration: int
    seed: int
    changes: dict[str, Any]


class _Description(pydantic.BaseModel):
    protocol: _Protocol
    spaces: _Spaces
    fork: _Fork | None
    replay_location: Literal["device", "host"]
    batch: list[int] | None
    settings_revision: int
    settings: dict[_SettingName, str]
    imports: dict[str, str | None]
    definitions: dict[str, str]


def check(description: Tree) -> None:
    """Raises a `ValueError` that names the first entry that is missing or of the wrong kind."""
    try:
        _Description.model_validate(description, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
