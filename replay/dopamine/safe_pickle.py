"""Reads other programs' pickles without running anything that they name.

Plain containers and numeric arrays are rebuilt. The few library classes that checkpoints are
known to hold become inert stand-ins, so their libraries need not be installed.
"""

import collections
import io
import pickle
import re
from pathlib import Path
from typing import IO, Any

import numpy as np

from replay.errors import DamagedFileError, UserError

MAX_BYTES = 500_000_000  # The largest of Dopamine's checkpoints has about 130 MB.


class ForbiddenPickleError(DamagedFileError, pickle.UnpicklingError):
    """A pickle names something outside the allow-list."""


class Inert:
    """Stands in for a foreign object: it keeps the arguments and attributes, and does nothing."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biufcSU":  # An array of objects could be made to point anywhere.
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)  # The pickle goes on to set its shape, dtype and bytes.


def _scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return _from_buffer(data.encode("latin1") if isinstance(data, str) else data, dtype, ())[()]


def _from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C") -> Any:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _jax_array(_: Any, __: Any, array_state: Any, *___: Any) -> np.ndarray:
    array = _empty_array()
    array.__setstate__(array_state)
    return array


_CONTAINERS = (list, tuple, dict, set, frozenset)
_ALLOWED: dict[str, Any] = {
    **{rf"(builtins|__builtin__)\.{kind.__name__}": kind for kind in _CONTAINERS},
    r"collections\.OrderedDict": collections.OrderedDict,
    r"collections\.defaultdict": lambda *_: {},
    r"_codecs\.encode": lambda text, _: text.encode("latin1"),  # Bytes, in protocol 2.
    r"numpy\.dtype": _plain_dtype,
    r"numpy\.ndarray": Inert,
    r"numpy\._?core\.multiarray\._reconstruct": _empty_array,
    r"numpy\._?core\.multiarray\.scalar": _scalar,
    r"numpy\._?core\.numeric\._frombuffer": _from_buffer,
    r"jax\._src\.array\._reconstruct_array": _jax_array,
    r"jax\._src\.device_array\.reconstruct_device_array": _jax_array,
    r"flax\.core\.frozen_dict\.FrozenDict": Inert,
    r"optax\.[\w.]+\.\w*State": Inert,
    r"functools\.partial": Inert,
    r"dopamine\.(tf\.)?replay_memory\.sum_tree\.SumTree": Inert,
}


class _Unpickler(pickle._Unpickler):
    """Extends the pure-Python unpickler. The C one allocates gigabytes for one damaged index."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 kept array bytes in strings.
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        for pattern, replacement in _ALLOWED.items():
            if re.fullmatch(pattern, f"{module}.{name}"):
                # A new subclass each time, since a pickle can also set attributes on a class.
                return type(name, (Inert,), {}) if replacement is Inert else replacement
        raise ForbiddenPickleError(
            f"{self._path} is a pickle that names {module}.{name}, which is not on the "
            "allow-list. Loading it could run code, so it was refused."
        )


def load(file: IO[bytes], path: Path) -> Any:
    """Unpickles `file`. `path` is for error messages."""
    try:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise DamagedFileError(f"{path} holds more than {MAX_BYTES:,} bytes, the limit.")
        return _Unpickler(io.BytesIO(data), path).load()
    except UserError:
        raise
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise DamagedFileError(f"{path} is damaged: {error or type(error).__name__}.") from None
