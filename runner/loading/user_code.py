"""The user's own code in a run: the run keeps a copy, and refuses to go on in an edited version."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from replay.disk import storage
from replay.errors import SettingError
from runner.config import registry
from runner.config.resolved_config import ResolvedConfig
from runner.runs import migrate
from runner.runs.run_directory import RunDirectory

# Gymnasium imports the module in an id or an entry point such as "my_envs:Catch-v0".
_MODULE_IN_ID = re.compile(r"""['"]([A-Za-z_][\w.]*):[\w/.-]+['"]""")


class ModuleSource(NamedTuple):
    """A module's file and its contents."""

    path: Path
    code: bytes


# A module's file can be edited while its earlier code is still what this process runs.
_imported: dict[str, tuple[Any, ModuleSource]] = {}


def source_of(module: str) -> ModuleSource | None:
    """The code that this process runs for a module, or would run. Nothing is imported."""
    spec = _find(module)
    if not (spec and spec.has_location and spec.origin):
        return None
    if module in _imported and _imported[module][0] is spec:  # A reload makes a new spec.
        return _imported[module][1]
    try:
        source = ModuleSource(Path(spec.origin), Path(spec.origin).read_bytes())
    except OSError:
        return None
    if module in sys.modules:
        _imported[module] = spec, source
    return source


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    package, _, name = module.rpartition(".")
    if not package:
        return importlib.machinery.PathFinder.find_spec(name)
    folders = (parent := _find(package)) and parent.submodule_search_locations
    # By its last name, since a namespace package's spec would look for its imported parent.
    return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None


@functools.cache
def installed_folders() -> tuple[Path, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(Path(folder).resolve() for folder in folders)


def _is_users(module: str) -> bool:
    if module.split(".")[0] in (*registry.OUR_PACKAGES, "__main__"):
        return False
    spec = _find(module)
    if not (spec and spec.has_location and spec.origin):
        return False
    return not any(map(Path(spec.origin).resolve().is_relative_to, installed_folders()))


def own_sources(modules: Iterable[str]) -> dict[str, ModuleSource]:
    """Those modules and all that they import, leaving out Levodopa and installed packages."""
    found: dict[str, ModuleSource] = {}
    waiting, seen = list(modules), {""}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if _is_users(module) and (source := source_of(module)):
            found[module] = source
            waiting += _imports_in(module, source)
    return found


@functools.cache
def _imports_in(module: str, source: ModuleSource) -> tuple[str, ...]:
    """The names that a module may import, at its top or inside its functions."""
    package = module if source.path.stem == "__init__" else module.rpartition(".")[0]
    names = _MODULE_IN_ID.findall(source.code.decode(errors="replace"))
    with contextlib.suppress(SyntaxError, ValueError):  # A compiled extension has no syntax.
        for node in ast.walk(ast.parse(source.code)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")):
                with contextlib.suppress(ImportError):
                    base = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(base, package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
    return tuple(names)


@functools.cache
def digest(code: bytes) -> str:
    """A hash of Python code that comments and layout do not change."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        code = ast.unparse(ast.parse(code)).encode()
    return hashlib.sha256(code).hexdigest()


def used_by(config: ResolvedConfig) -> dict[str, ModuleSource]:
    """The user's modules that a run with these settings depends on."""
    defining = (getattr(each, "__module__", None) or "" for each in config.callables.values())
    in_ids = _MODULE_IN_ID.findall(" ".join(config.values.values()))
    return own_sources([*config.imports, *defining, *in_ids])


def keep_copies(run: RunDirectory, sources: Mapping[str, ModuleSource]) -> None:
    """Copies into the run each module that it does not have yet."""
    for module, source in sources.items():
        if source.path.suffix == ".py" and not (copy := _copy_path(run, module, source)).exists():
            with storage.atomic_write(copy) as file:
                file.write(source.code)


def _copy_path(run: RunDirectory, module: str, source: ModuleSource) -> Path:
    place = run.modules.joinpath(*module.split("."))
    return place / "__init__.py" if source.path.stem == "__init__" else place.with_suffix(".py")


def require_unedited(run: RunDirectory, callables: Mapping[str, Any]) -> None:
    """Refuses if the code that this process would run is not what the run was trained with.

    `callables` are the functions and classes that the settings now refer to, by name.
    """
    for copy in sorted(run.modules.rglob("*.py")):
        parts = copy.relative_to(run.modules).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if all(map(str.isidentifier, parts)) and (source := source_of(module)):
            require_same_module(run, module, source)
    require_same_definitions(run, callables)


def require_same_module(run: RunDirectory, module: str, source: ModuleSource) -> None:
    """Refuses a module that differs from the run's copy of it, if the run has one."""
    if not (copy := _copy_path(run, module, source)).exists():
        return
    versions = migrate.trained_versions(copy)
    if digest(source.code) not in (digest(storage.read_bytes(path)) for path in versions):
        restart = " in a new process" if module in sys.modules else ""
        raise SettingError(
            f"{source.path} has changed since {run.root} was trained, and the run's weights could "
            f"mean something else in the new code. Undo the edit, or pass --trust_code{restart} to "
            f"use the run's own copy (to resume, with --gin_files={run.config}). If the edit "
            f"changes no result, copy the file over {versions[-1]}."
        )


def definitions(callables: Mapping[str, Any]) -> dict[str, str]:
    """A hash of each function or class from a script or a notebook, which has no module to copy."""
    own = {
        n: each for n, each in callables.items() if getattr(each, "__module__", "") == "__main__"
    }
    return {name: found for name, each in own.items() if (found := _definition_digest(each))}


def require_same_definitions(run: RunDirectory, callables: Mapping[str, Any]) -> None:
    for name, trained in run.description()["definitions"].items():
        if name in callables and _definition_digest(callables[name]) not in (None, trained):
            raise SettingError(
                f"{name} has been redefined since {run.root} was trained, and the run's weights "
                "could mean something else in the new code. Restore its earlier definition. If the "
                f'edit changes no result, delete it from "definitions" in {run.run_json}.'
            )


def _definition_digest(target: Any) -> str | None:
    texts = sorted(set(_definition_texts(target, getattr(target, "__module__", None), set())))
    return hashlib.sha256("\n".join(texts).encode()).hexdigest() if texts else None


def _definition_texts(target: Any, module: str | None, seen: set[int]) -> Iterator[str]:
    """The code of a function or class, and of the helpers and CONSTANTS that it has beside it."""
    target = getattr(target, "fget", None) or getattr(target, "__func__", target)
    if id(target) in seen or not (inspect.isclass(target) or inspect.isfunction(target)):
        return
    seen.add(id(target))
    if inspect.isclass(target):
        for parent in (each for each in target.__mro__ if each.__module__ == module):
            for member in vars(parent).values():
                yield from _definition_texts(member, module, seen)
        return
    function = inspect.unwrap(target)
    if function.__module__ != module or function.__name__ == "<lambda>":
        return
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # Generated code has no source.
        yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        for name in _global_names(function.__code__):
            value = function.__globals__.get(name)
            if name.isupper() and isinstance(value, int | float | str):
                yield f"{name} = {value!r}"
            yield from _definition_texts(value, module, seen)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
