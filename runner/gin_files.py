"""Reads gin files and bindings. Every error names the file and the line."""

import importlib
import importlib.machinery
import sys
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import gin
from gin import config_parser

from agents import gin_state
from replay.errors import MissingFileError, SettingError, suggestion
from replay.storage import PathLike

# Found by path, since a user's own `configs` package may come first on sys.path.
PACKAGED_CONFIGS = Path(__file__).resolve().parent.parent / "configs"

# Gin knows a name once its module is imported. These define all of ours.
_ALWAYS_IMPORTED = ("runner.run_experiment", "runner.envs.gym_lib")


def load(
    gin_files: Iterable[PathLike],
    gin_bindings: Iterable[str],
    *,
    module_folders: Sequence[Path] | None = None,
) -> None:
    """Replaces gin's configuration.

    An `import` looks beside its gin file, or in `module_folders` if they are given, and then
    in the working directory.
    """
    for module in _ALWAYS_IMPORTED:
        importlib.import_module(module)
    gin.clear_config()
    gin_state.imports.clear()
    gin.enter_interactive_mode()  # A notebook cell may define a configurable a second time.
    reader = _Reader(module_folders)
    for name in gin_files:
        reader.read_file(find(name), ())
    for binding in gin_bindings:
        reader.read(binding, ())
    reader.require_macros()


def find(name: PathLike, beside: Path | None = None) -> Path:
    folders = [Path(), PACKAGED_CONFIGS.parent, PACKAGED_CONFIGS]
    for folder in [beside, *folders] if beside else folders:
        if (folder / name).is_file():
            return folder / name
    presets = sorted(path.name for path in PACKAGED_CONFIGS.glob("*.gin"))
    raise MissingFileError(
        f"There is no gin file {name}.{suggestion(Path(name).name, presets)} "
        f"The packaged ones are {', '.join(presets)}."
    )


class _Reader(gin.config.ParserDelegate):
    def __init__(self, module_folders: Sequence[Path] | None) -> None:
        super().__init__()
        self._module_folders = module_folders
        self._macros_used: dict[str, str] = {}  # Name -> where.
        self._source = ""

    def read_file(self, path: Path, includers: tuple[Path, ...]) -> None:
        if any(path.samefile(includer) for includer in includers):
            raise SettingError(f"{path} includes itself, by way of {includers[-1]}.")
        encodings = ["utf_8", "utf_16", "cp1252"]
        text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1.0).best()
        if text is None:
            raise SettingError(f"{path} is not a text file.")
        self.read(str(text), (*includers, path))

    def read(self, text: str, files: tuple[Path, ...]) -> None:
        """`files` is the chain of includes that ends in this text. A binding has none."""
        for where, statement in self._statements(text, files):
            try:
                self._execute(statement, files)
            except (SettingError, MissingFileError) as error:
                raise type(error)(f"{where}: {error.message}") from None

    def require_macros(self) -> None:
        defined = [scope for scope, name in gin_state.bound if name == gin_state.MACRO]
        for name, source in self._macros_used.items():
            if name not in defined:
                raise SettingError(
                    f"{source}: %{name} is never defined.{suggestion(name, defined)}"
                )

    def _statements(self, text: str, files: tuple[Path, ...]) -> Iterator[tuple[str, Any]]:
        def place(line: int | None) -> str:
            return f"{files[-1]}, line {line}" if files else f"The binding {text!r}"

        parser = None
        try:
            self._source = str(files[-1]) if files else place(None)
            parser = config_parser.ConfigParser("\n".join(text.splitlines()) + "\n", self)
            for statement in parser:
                source = self._source
                yield place(statement.location.line_num), statement
                self._source = source
        except SettingError as error:
            line = parser._current_token.start[0] if parser else 1
            raise SettingError(f"{place(line)}: {error.message}") from None
        except SyntaxError as error:
            problem = error.msg.splitlines()[0]
            if "malformed node" in problem or "parse value" in problem:
                problem = "Unable to parse value. Text needs quotes, and gin does no arithmetic."
            raise SettingError(f"{place(error.lineno)}: {problem}") from None
        except tokenize.TokenError as error:
            problem = "a bracket or a quote is never closed."
            raise SettingError(f"{place(error.args[1][0])}: {problem}") from None

    def _execute(self, statement: Any, files: tuple[Path, ...]) -> None:
        folder = files[-1].parent if files else None
        if isinstance(statement, config_parser.IncludeStatement):
            self.read_file(find(statement.filename, folder), files)
        elif isinstance(statement, config_parser.ImportStatement):
            beside = [folder] if folder else []
            _import(
                statement.module, beside if self._module_folders is None else self._module_folders
            )
        elif isinstance(statement, config_parser.BindingStatement):
            _bind(statement)

    # Called by the parser.

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        _full_name(scoped_selector.rsplit("/", 1)[-1])
        return super().configurable_reference(scoped_selector, evaluate)

    def macro(self, name: str) -> Any:
        reference = super().macro(name)
        if reference.configurable.selector == gin_state.MACRO:
            self._macros_used[name] = self._source
        return reference


def _bind(statement: config_parser.BindingStatement) -> None:
    scope, selector, parameter, value, _ = statement
    if not parameter:
        macro = f"{scope}/{selector}" if scope else selector
        gin.bind_parameter((macro, gin_state.MACRO, "value"), value)
        return
    full_name = _full_name(selector)
    try:
        gin.bind_parameter((scope, full_name, parameter), value)
    except ValueError:
        raise SettingError(
            f"There is no setting {selector}.{parameter}.{_nearest_setting(full_name, parameter)}"
        ) from None


def _nearest_setting(full_name: str, parameter: str) -> str:
    owners = [n for n in gin_state.all_names() if parameter in gin_state.defaults(_full_name(n))]
    if owners:
        return f" Did you mean {' or '.join(f'{owner}.{parameter}' for owner in owners)}?"
    known = gin_state.defaults(full_name)
    return suggestion(parameter, known) or f" It has {', '.join(known) or 'none'}."


def _full_name(name: str) -> str:
    matches = gin_state.matches(name)
    if len(matches) > 1:
        raise SettingError(f"{name} could be {' or '.join(matches)}. Write more of its name.")
    if not matches:
        hint = suggestion(name.rsplit(".", 1)[-1], gin_state.all_names())
        raise SettingError(
            f"Nothing is called {name}.{hint or ' If it is yours, import its module.'}"
        )
    return matches[0]


def _import(module: str, folders: Sequence[Path]) -> None:
    package = module.split(".")[0]
    importlib.invalidate_caches()
    candidates = (str(folder.resolve()) for folder in (*folders, Path()))
    home = next(
        (f for f in candidates if importlib.machinery.PathFinder.find_spec(package, [f])), None
    )
    if home and home not in sys.path:
        sys.path.append(home)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed.
        raise SettingError(
            f"No module {module} is installed, beside the gin file or in the working directory."
        ) from None
    gin_state.imports[module] = home
