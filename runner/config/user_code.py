"""The modules that a run's gin files import: its copies of them, and when they may be run."""

import hashlib
import importlib
import importlib.machinery
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from agents.config import gin_state
from replay.disk import storage
from replay.errors import SettingError
from runner.output import console
from runner.runs.run_directory import RunDirectory

_OURS = ("runner", "agents", "replay")


def keep_copies(run: RunDirectory, modules: Iterable[str]) -> None:
    """Copies the user's modules into the run. One that has changed is named, and kept twice."""
    for name, source in _own_files(modules).items():
        code, copy = source.read_bytes(), run.modules / name
        if copy.exists() and copy.read_bytes() != code:
            first, copy = copy, _later_version(copy, code)
            console.warn(
                f"{source} has changed since the run started, so the run may differ from an "
                f"unbroken one. It was {first}, and is now {copy}."
            )
        if not copy.exists():
            with storage.atomic_write(copy) as file:
                file.write(code)


def warn_of_edits(run: RunDirectory, modules: Iterable[str]) -> None:
    """Names edited modules, as the same weights in another network give other results."""
    for name, source in _own_files(modules).items():
        if (copy := run.modules / name).exists() and source.exists():
            code = source.read_bytes()
            if copy.read_bytes() != code and not _later_version(copy, code).exists():
                console.warn(
                    f"{source} has changed since {run.root} was trained, so the results may be "
                    f"wrong. --trust_code uses the run's own copy, {copy}."
                )


def _later_version(copy: Path, code: bytes) -> Path:
    return copy.with_suffix(f".{hashlib.sha256(code).hexdigest()[:8]}.py")


def _own_files(modules: Iterable[str]) -> dict[Path, Path]:
    """The modules' files, by their place under modules/. Installed packages are left out."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    files = {}
    for name in modules:
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin and origin.endswith(".py") and name.split(".")[0] not in _OURS:
            source, place = Path(origin), Path(*name.split("."))
            if not any(source.is_relative_to(folder) for folder in installed):
                is_package = source.name == "__init__.py"
                files[place / source.name if is_package else place.with_suffix(".py")] = source
    return files


def folders_for_reading(run: RunDirectory) -> list[Path]:
    """The folders that a run names for its modules, but none that could have come with it."""
    named = (Path(folder) for folder in run.description()["imports"].values() if folder)
    return [f for f in named if f == f.resolve() and not f.is_relative_to(run.root.resolve())]


def folders_for_training(gin_file: Path | None) -> list[Path]:
    """Import folders: the file's, and for a run's config the run's, then its copies."""
    if gin_file is None:
        return []
    if gin_file == (run := RunDirectory(gin_file.parent)).config and run.run_json.exists():
        return [gin_file.parent, *folders_for_reading(run), run.modules]
    return [gin_file.parent]


def import_module(module: str, folders: Sequence[Path], untrusted: Path | None) -> None:
    """Imports from `folders` or the working directory, but runs nothing inside `untrusted`."""
    package = module.split(".")[0]
    importlib.invalidate_caches()
    candidates = (str(folder.resolve()) for folder in (*folders, Path()))
    home = next(
        (f for f in candidates if importlib.machinery.PathFinder.find_spec(package, [f])), None
    )
    ask = " If you trust the run's own copy, pass --trust_code." if untrusted else ""
    is_untrusted = untrusted and home and Path(home).is_relative_to(untrusted.resolve())
    if home and home not in sys.path and not is_untrusted:
        sys.path.append(home)
    if untrusted and _would_load_from(untrusted, module):
        raise SettingError(f"The module {module} is inside the run, so it is not imported.{ask}")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed.
        raise SettingError(
            f"No module {module} is installed, beside the gin file or in the working directory."
            + ask
        ) from None
    gin_state.imports[module] = home


def _would_load_from(folder: Path, module: str) -> bool:
    """Whether importing `module` would run code inside `folder`, as it does from a shell there."""
    parts, locations = module.split("."), None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        if name in sys.modules:
            locations = list(getattr(sys.modules[name], "__path__", ()))
            continue
        spec = importlib.machinery.PathFinder.find_spec(name, locations)
        if spec is None:
            return False
        if spec.origin and Path(spec.origin).resolve().is_relative_to(folder.resolve()):
            return True
        locations = list(spec.submodule_search_locations or ())
    return False
