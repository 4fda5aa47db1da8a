"""Keeps code that arrived with someone's run from being executed without --trust_code.

A downloaded run with a module beside it looks just like the user's own, and anything in the run can
be forged. So training notes each of the user's modules, by path and contents, in the user's state
folder. A stored run's settings can then import only what is installed, or what has such a note.
"""

import contextlib
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import platformdirs

from replay.errors import SettingError
from runner.config import bindings, registry
from runner.loading import user_code
from runner.loading.user_code import ModuleSource
from runner.runs.run_directory import RunDirectory

_allowed: set[str] = set()  # What the user's own gin files have imported in this process.


def allow(sources: Iterable[ModuleSource]) -> None:
    """Trusts these modules until the process ends."""
    _allowed.update(map(_key, sources))


def remember(sources: Iterable[ModuleSource]) -> None:
    """Trusts these modules in later processes too, as long as they stay where and as they are."""
    for source in sources:
        with contextlib.suppress(OSError):  # With no home to write to, --trust_code still works.
            _notes().mkdir(parents=True, exist_ok=True)
            (_notes() / _key(source)).touch()


def _notes() -> Path:
    return platformdirs.user_state_path("levodopa") / "trained_code"


def _key(source: ModuleSource) -> str:
    named = f"{source.path.resolve()} {user_code.digest(source.code)}"
    return hashlib.sha256(named.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def code_of_stored_runs() -> Iterator[None]:
    """A block in which the loaded runs' settings take effect, and so may import modules.

    With --trust_code the runs' own copies are found first. Without it, every import is checked,
    whether a gin file, Gymnasium or another module asks for it.
    """
    with contextlib.ExitStack() as stack:
        for run in map(RunDirectory, bindings.origin.stored_runs):
            if bindings.origin.trust_code:
                sys.path.insert(0, copies := str(run.modules.resolve()))
                stack.callback(sys.path.remove, copies)
            else:
                guard = _Guard(run)
                sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), guard)
                stack.callback(sys.meta_path.remove, guard)
        yield


def import_for_user(module: str, folders: Sequence[Path]) -> None:
    """Imports a module that the user names: an installed one, or from `folders` or the cwd."""
    _import(module, folders, "")
    allow(user_code.own_sources([module]).values())


def import_for_run(module: str, run: RunDirectory, folders: Sequence[Path] = ()) -> None:
    """Imports a module that a stored run names, from where it was when the run was trained."""
    if module.rpartition(".")[2] == "__main__":
        raise SettingError(f"{run.root} imports {module}, which would run a program.")
    trained_in = run.description()["imports"].get(module)
    with code_of_stored_runs():
        beside = [run.root] * bindings.origin.trust_code
        advice = "" if beside else " If you trust the run's own copy, pass --trust_code."
        _import(module, [*_named_folders(run), *beside, *folders], advice)
        user_code.own_sources([module])  # Notes what was imported, before any later edit.
    bindings.origin.imports[module] = bindings.origin.imports[module] or trained_in


def _named_folders(run: RunDirectory) -> list[Path]:
    return [Path(folder) for folder in run.description()["imports"].values() if folder]


def _import(module: str, folders: Sequence[Path], advice: str) -> None:
    importlib.invalidate_caches()
    package, find = module.split(".")[0], importlib.machinery.PathFinder.find_spec
    candidates = (str(folder.resolve()) for folder in (*folders, Path()))
    home = next((folder for folder in candidates if find(package, [folder])), None)
    added = [home] if home and home not in sys.path else []
    sys.path += added
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed.
        raise SettingError(
            f"No module {module} is installed, beside the gin file or in the working directory."
            + advice
        ) from None
    finally:
        # A folder stays on the path only if the module came from it, since a run can name any.
        source = user_code.source_of(module) if module in sys.modules else None
        if added and not (source and source.path.is_relative_to(added[0])):
            sys.path.remove(added[0])
    bindings.origin.imports[module] = home


class _Guard(importlib.abc.MetaPathFinder):
    """Refuses to import a file that could have arrived with `run`. It finds no module itself."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, self._root = run, run.root.resolve()
        named = _named_folders(run) if run.run_json.exists() else []
        near = {Path.cwd(), *self._root.parents, *(folder.resolve() for folder in named)}
        self._near = near - set(user_code.installed_folders())

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin) or name.split(".")[0] in registry.OUR_PACKAGES:
            return
        file = Path(spec.origin).absolute()
        depth = name.count(".") + (spec.submodule_search_locations is not None)
        on_path = file.parents[min(depth, len(file.parents) - 1)].resolve()
        is_inside = any(each.is_relative_to(self._root) for each in (file.resolve(), on_path))
        if not (is_inside or on_path in self._near):
            return
        source = ModuleSource(file, file.read_bytes())
        if _key(source) not in _allowed and not (_notes() / _key(source)).exists():
            user_code.require_same_module(self._run, name, source)
            raise SettingError(
                f"{self._run.root} would execute {file}, which you have not trained with on this "
                "machine. It may have come with the run. If you trust the run and the files "
                "around it, pass --trust_code."
            )
