"""From gin text to statements that know where they stand. Nothing is imported or bound yet."""

import contextlib
import dataclasses
import itertools
import os
import tokenize
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
from gin import config_parser

from replay.disk.storage import PathLike
from replay.errors import MissingFileError, SettingError, suggestion

# Found by path, since a user's own `configs` package may come first on sys.path.
PACKAGED_CONFIGS = Path(__file__).resolve().parents[2] / "configs"

MAX_BYTES = 1_000_000  # Of all files together, each time that one is included.
MAX_INCLUDE_DEPTH = 32
MAX_INCLUDES = 1_000
MAX_NESTING = 32


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str
    evaluate: bool = False

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.evaluate else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Statement:
    where: str  # For error messages.
    file: Path | None  # None for a binding given by itself.


@dataclasses.dataclass(frozen=True)
class Import(Statement):
    module: str


@dataclasses.dataclass(frozen=True)
class Binding(Statement):
    scope: str
    owner: str
    parameter: str  # Empty where `owner` is a macro that is being defined.
    value: Any

    @property
    def name(self) -> str:
        return f"{self.scope}/{self.owner}.{self.parameter}".strip("/.")


def read(gin_files: Iterable[PathLike], gin_bindings: Iterable[str]) -> list[Statement]:
    """In order, with each include replaced by what it holds."""
    reader = _Reader()
    statements = [s for name in gin_files for s in reader.read_file(find(name), ())]
    statements += [s for binding in gin_bindings for s in reader.read(binding, ())]
    _require_bounded_values([s for s in statements if isinstance(s, Binding)])
    return statements


def _require_bounded_values(bindings: list[Binding]) -> None:
    """A few lines of macros that each use the last one twice would fill any memory."""
    macros = {binding.name: binding.value for binding in bindings if not binding.parameter}
    parts = itertools.count()

    def visit(value: Any, depth: int) -> None:
        if depth > MAX_NESTING:
            raise SettingError(
                f"Brackets and macros may go {MAX_NESTING} deep. "
                "Is a macro defined by way of itself?"
            )
        if next(parts) > MAX_BYTES:
            raise SettingError(f"With macros spelt out, values pass {MAX_BYTES:,} parts in all.")
        if isinstance(value, Macro):
            visit(macros.get(value.name), depth + 1)
        elif isinstance(value, dict | list | tuple):
            for item in value.items() if isinstance(value, dict) else value:
                visit(item, depth + 1)

    for binding in bindings:
        with located(binding.where):
            visit(binding.value, 0)


def find(name: PathLike, beside: Path | None = None) -> Path:
    folders = [Path(), PACKAGED_CONFIGS.parent, PACKAGED_CONFIGS]
    for folder in [beside, *folders] if beside else folders:
        if os.path.isfile(folder / name):  # noqa: PTH113, as Path raises on too long a name.
            return folder / name
    presets = sorted(path.name for path in PACKAGED_CONFIGS.glob("*.gin"))
    raise MissingFileError(
        f"There is no gin file {name}.{suggestion(Path(name).name, presets)} "
        f"The packaged ones are {', '.join(presets)}."
    )


def replace_names(value: Any, replace: Callable[[Reference | Macro], Any]) -> Any:
    """`value`, with each reference and macro in it replaced."""
    if isinstance(value, Reference | Macro):
        return replace(value)
    if isinstance(value, dict):
        return dict(replace_names(item, replace) for item in value.items())
    if isinstance(value, list | tuple):
        return type(value)(replace_names(item, replace) for item in value)
    return value


class _Reader(config_parser.ParserDelegate):
    def __init__(self) -> None:
        self._bytes = self._files = 0

    def read_file(self, path: Path, includers: tuple[Path, ...]) -> Iterator[Statement]:
        if any(path.samefile(includer) for includer in includers):
            raise SettingError(f"{path} includes itself, by way of {includers[-1]}.")
        if len(includers) > MAX_INCLUDE_DEPTH:
            raise SettingError(f"Includes may go {MAX_INCLUDE_DEPTH} deep, and {path} is deeper.")
        self._bytes, self._files = self._bytes + path.stat().st_size, self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_INCLUDES:
            raise SettingError(
                f"With {path}, the gin files pass the limit of {MAX_BYTES:,} bytes "
                f"or {MAX_INCLUDES:,} includes in all."
            )
        encodings = ["utf_8", "utf_16", "cp1252"]
        text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1.0).best()
        if text is None:
            raise SettingError(f"{path} is not a text file.")
        yield from self.read(str(text), (*includers, path))

    def read(self, text: str, files: tuple[Path, ...]) -> Iterator[Statement]:
        """`files` is the chain of includes that ends in this text. A binding has none."""
        file = files[-1] if files else None

        def place(line: int | None) -> str:
            return f"{file}, line {line}" if file else f"The binding {text!r}"

        for parsed in self._parse(text, place):
            where = place(parsed.location.line_num)
            if isinstance(parsed, config_parser.IncludeStatement):
                with located(where):
                    yield from self.read_file(find(parsed.filename, file and file.parent), files)
            elif isinstance(parsed, config_parser.ImportStatement):
                yield Import(where, file, parsed.module)
            elif isinstance(parsed, config_parser.BindingStatement):
                yield Binding(where, file, *parsed[:4])

    def _parse(self, text: str, place: Callable[[int | None], str]) -> list[Any]:
        parsed: list[Any] = []
        try:
            parsed.extend(config_parser.ConfigParser("\n".join(text.splitlines()) + "\n", self))
        except SyntaxError as error:
            problem = error.msg.splitlines()[0]
            if "malformed node" in problem or "parse value" in problem:
                problem = "Unable to parse value. Text needs quotes, and gin does no arithmetic."
            raise SettingError(f"{place(error.lineno)}: {problem}") from None
        except tokenize.TokenError as error:
            problem = "a bracket or a quote is never closed."
            raise SettingError(f"{place(error.args[1][0])}: {problem}") from None
        except (RecursionError, TypeError, ValueError, SystemError) as error:
            line = parsed[-1].location.line_num + 1 if parsed else 1
            raise SettingError(f"{place(line)} or later: gin cannot read it ({error}).") from None
        return parsed

    # Called by the parser.

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Reference:
        return Reference(scoped_selector, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Puts a statement's place before the errors that it causes."""
    try:
        yield
    except (SettingError, MissingFileError) as error:
        raise type(error)(f"{where}: {error.message}") from None
