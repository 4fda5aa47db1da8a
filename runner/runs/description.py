"""The entries of run.json that other code relies on. Reading a run checks them."""

from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from replay.disk.storage import Tree

_SettingName = Annotated[str, pydantic.Field(pattern=r"\.")]
_Dtype: Any = Literal[*(name for name in np.sctypeDict if isinstance(name, str))]


class _Protocol(pydantic.BaseModel):
    game: str


class _Spaces(pydantic.BaseModel, extra="forbid"):
    num_actions: pydantic.PositiveInt
    observation_shape: list[pydantic.PositiveInt]
    observation_dtype: _Dtype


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
