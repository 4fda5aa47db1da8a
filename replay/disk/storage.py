"""Files that are whole or absent, and that tell when they have been damaged."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy

from replay.disk import folders
from replay.errors import DamagedFileError, MissingFileError, UserError

FORMAT_VERSION = 1  # The version given to a file that needs no newer format.
NEWEST_FORMAT = 3

# Nested dicts whose leaves are NumPy arrays or JSON values.
Tree = dict[str, Any]
PathLike = str | os.PathLike[str]

_HEADER_KEY = "levodopa"


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once all of it is on the disk."""
    partial = partial_path(path).name
    with folders.opened(path.parent) as folder:
        folder.remove(partial)  # A process that has lost the folder may still have it open.
        try:
            with open(partial, "xb", opener=folder.open) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            folders.require_held(path)
            folder.rename(partial, folder, path.name)
        except BaseException:
            folder.remove(partial)
            raise
        folder.sync()


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    with folders.opened(path.parent) as folder, open(path.name, "ab", opener=folder.open) as file:
        folders.require_held(path)
        yield file


def remove(path: Path) -> None:
    """Deletes a file, if it is there."""
    with folders.opened(path.parent) as folder:
        folder.remove(path.name)


def link(source: Path, path: Path) -> None:
    """Gives `path` the contents of a file that never changes: by a hard link, or else a copy."""
    with folders.opened(path.parent) as folder:
        folder.remove(path.name)
        try:
            folder.link(source, path.name)
        except OSError:  # Another file system, or one without links.
            contents = read_bytes(source)
            with atomic_write(path) as file:
                file.write(contents)
        folder.sync()


def move(path: Path, target: Path) -> None:
    with folders.opened(path.parent) as source, folders.opened(target.parent) as folder:
        source.rename(path.name, folder, target.name)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_npy(
    file: Any, shape: tuple[int, ...], dtype: npt.DTypeLike, pieces: Iterable[np.ndarray]
) -> None:
    """Writes an array a few rows at a time, so that it is never in memory whole."""
    header = {
        "descr": np.lib.format.dtype_to_descr(np.dtype(dtype)),
        "fortran_order": False,
        "shape": shape,
    }
    np.lib.format.write_array_header_1_0(file, header)
    for piece in pieces:
        file.write(piece.tobytes())


def remove_partial_files(directory: Path) -> None:
    """Removes what a process killed inside `atomic_write` left behind."""
    for path in directory.glob(".*.partial"):
        remove(path)


def numbered_files(directory: Path, template: str) -> dict[int, Path]:
    """Finds the files named like `template`, where `{}` is a number, in numerical order."""
    before, after = template.split("{}")
    pattern = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    with explaining_read_errors(directory):
        paths = list(directory.iterdir()) if directory.is_dir() else []
    matches = ((pattern.fullmatch(path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


@contextlib.contextmanager
def explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing.") from None
    except PermissionError:
        raise UserError(f"You have no permission to read {path}.") from None
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_bytes(path: Path) -> bytes:
    with explaining_read_errors(path):
        return path.read_bytes()


def require_known_format(path: Path, version: int) -> None:
    if version > NEWEST_FORMAT:
        raise UserError(
            f"{path} has format {version}, and this Levodopa reads up to format "
            f"{NEWEST_FORMAT}. Install a newer Levodopa."
        )


def save_json(path: Path, tree: Tree) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **tree}, indent=2) + "\n")


@contextlib.contextmanager
def loaded_json(path: Path, advice: str = "") -> Iterator[Tree]:
    """Yields what `save_json` wrote. A missing or ill-typed entry in the block counts as damage."""
    text = read_bytes(path)
    try:
        tree = json.loads(text)
        require_known_format(path, tree["format_version"])
        yield tree
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}. {advice}".strip()) from None


def save_tree(path: Path, tree: Tree, format_version: int | None = None) -> str:
    """Writes a safetensors file whose tensors are named by their paths. Returns its checksum."""
    arrays: dict[str, np.ndarray] = {}
    values = _take_arrays(tree, "", arrays)
    header = {"format_version": format_version or FORMAT_VERSION, "values": values}
    checksum = _checksum(header, arrays)
    # One metadata entry, because safetensors writes several in random order.
    metadata = {_HEADER_KEY: json.dumps({**header, "checksum": checksum})}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))
    return checksum


def load_tree(path: Path, expected_checksum: str | None = None) -> Tree:
    """Reads what `save_tree` wrote, having verified all of it."""
    with _opened(path) as (file, header):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        checksum = header.pop("checksum")
    if checksum != _checksum(header, arrays):
        raise DamagedFileError(f"{path} is damaged: its contents do not match its checksum.")
    if expected_checksum not in (None, checksum):
        raise DamagedFileError(f"{path} has been replaced by another file since it was saved.")
    require_known_format(path, header["format_version"])

    tree: Tree = header["values"]
    for name, array in arrays.items():
        *branches, leaf = (part.replace("%2F", "/") for part in name.split("/"))
        node = tree
        for branch in branches:
            node = node[branch]
        node[leaf] = array
    return tree


def read_header(path: Path) -> Tree:
    """A saved tree's checksum, format_version and values, without its arrays. None is verified."""
    with _opened(path) as (_, header):
        return {name: header[name] for name in ("checksum", "format_version", "values")}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Tree]]:
    damage = (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError)
    # safetensors reports any failure to open as a missing file.
    with explaining_read_errors(path), path.open("rb"):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                yield file, json.loads(file.metadata()[_HEADER_KEY])
        except damage as error:
            raise DamagedFileError(f"{path} is damaged: {error}.") from None


def _take_arrays(tree: Mapping[str, Any], prefix: str, arrays: dict[str, np.ndarray]) -> Tree:
    """Moves the arrays of `tree` into `arrays` and returns the rest."""
    rest = {}
    for name, value in tree.items():
        path = prefix + str(name).replace("/", "%2F")  # Some flax layers have one in a name.
        if isinstance(value, Mapping):
            rest[name] = _take_arrays(value, f"{path}/", arrays)
        elif isinstance(value, np.ndarray):
            # safetensors writes an array's memory as it lies, whatever its strides.
            arrays[path] = np.asarray(value, order="C")
        else:
            rest[name] = value
    return rest


def _checksum(header: Tree, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
