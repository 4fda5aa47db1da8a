"""Loads gin files: the user's, Dopamine's, and the config.gin of stored runs."""

import contextlib
import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from replay.disk.storage import PathLike
from replay.errors import SettingError
from runner.compat import gin_translation
from runner.config import bindings, gin_files, gin_statements, registry, resolved_config
from runner.config.gin_statements import Binding, Import, Statement, located
from runner.loading import trust
from runner.runs import migrate
from runner.runs.run_directory import RunDirectory

# Gin knows a name once its module is imported. These define all of ours.
_ALWAYS_IMPORTED = ("runner.run_experiment", "runner.config.classic_control")


def load(
    files: Iterable[PathLike],
    more_bindings: Iterable[str],
    *,
    trust_code: bool = False,
    module_folders: Sequence[Path] = (),
) -> None:
    """Replaces gin's configuration with that of the files, then the bindings.

    An `import` looks beside its gin file, in `module_folders` and in the working directory. One in
    a run's config.gin needs `trust_code`, unless the user has trained with that module.
    """
    files = list(files)
    statements = read(files, more_bindings)
    runs = list(dict.fromkeys(filter(None, map(_run_of, statements))))
    statements, ignored = gin_translation.translate(statements)
    preset = "+".join(filter(None, map(_preset_of, files))) or None
    absolute = tuple(root.absolute() for root in runs)
    bindings.clear(bindings.Origin(preset, {}, tuple(ignored), {}, absolute, trust_code))

    imports = [statement for statement in statements if isinstance(statement, Import)]
    for each in sorted(imports, key=lambda each: _run_of(each) is not None):  # The user's first.
        with located(each.where):
            if root := _run_of(each):
                trust.import_for_run(each.module, RunDirectory(root), module_folders)
            else:
                beside = [each.file.parent] if each.file else []
                trust.import_for_user(each.module, [*beside, *module_folders])
    gin_files.bind_all([s for s in statements if isinstance(s, Binding)], gin_translation.hint)
    for run in map(RunDirectory, runs):  # An older config.gin lacks the settings added since.
        _bind_stored(run, migrate.outdated(run.description()))


@contextlib.contextmanager
def loaded(files: Iterable[PathLike], more_bindings: Iterable[str]) -> Iterator[None]:
    """A block with that configuration. Afterwards gin has the caller's again."""
    with bindings.temporary():
        load(files, more_bindings)
        yield


def read(files: Iterable[PathLike], more_bindings: Iterable[str] = ()) -> list[Statement]:
    """The statements of gin files and bindings, with those of stored runs upgraded."""
    for module in _ALWAYS_IMPORTED:
        importlib.import_module(module)
    statements: list[Statement] = []
    for root, group in itertools.groupby(gin_statements.read(files, more_bindings), _run_of):
        own = list(group)
        if root:
            own = migrate.upgraded_statements(own, RunDirectory(root).description())
        statements += own
    return statements


def _run_of(statement: Statement) -> Path | None:
    """The stored run whose config.gin holds the statement, or includes the file that does."""
    files = (*statement.includers, statement.file)
    return next((file.parent for file in files if file and _is_runs_config(file)), None)


def _is_runs_config(file: Path) -> bool:
    run = RunDirectory(file.parent)
    return file.name == run.config.name and run.run_json.exists()


def _preset_of(file: PathLike) -> str | None:
    if _is_runs_config(path := Path(file)):
        return RunDirectory(path.parent).description()["preset"]
    return path.stem


def keep_stored_settings(run: RunDirectory) -> list[str]:
    """Binds a stored run's value of every setting that is not bound. Returns their names.

    What is bound stays, so that a real difference is still refused. The exception is a value that
    a packaged preset has changed since the run was stored.
    """
    if not run.run_json.exists():
        return []
    description, origin = run.description(), bindings.origin
    earlier_runs = origin.stored_runs
    origin.stored_runs = tuple(dict.fromkeys([*earlier_runs, run.root.absolute()]))
    refusal = None
    for module in [module for module in description["imports"] if module not in origin.imports]:
        try:
            trust.import_for_run(module, run)
        except SettingError as error:  # It matters only if a setting that is kept needs it.
            refusal = error
    try:
        kept = _bind_stored(run, description["settings"])
    except SettingError as error:
        raise refusal or error from None
    if not any(map(differs_from_default, kept)):
        origin.stored_runs = earlier_runs  # Nothing of the run's can import a module.
    return kept


def _bind_stored(run: RunDirectory, names: Iterable[str]) -> list[str]:
    description = run.description()
    outdated = migrate.outdated(description)
    presets = {preset for preset, _ in bindings.origin.from_presets.values()}

    def is_kept(name: str) -> bool:
        text, (_, owner, parameter) = description["settings"][name], registry.split(name)
        owners = registry.matches(owner)
        if not resolved_config.is_writable(text) or len(owners) != 1:
            return False
        if name in outdated and bindings.preset_of(name):
            return bool(outdated[name] & {None, *presets})
        return parameter in registry.defaults(owners[0]) and not bindings.is_bound(name)

    kept = list(filter(is_kept, names))
    with located(str(run.run_json)):
        gin_files.bind_all([stored_binding(n, description["settings"][n]) for n in kept])
    return kept


def stored_binding(name: str, text: str) -> Binding:
    """A setting of run.json as a statement."""
    match gin_statements.read([], [f"{name} = {text}"]):
        case [Binding() as binding]:
            return binding
    raise SettingError(f"The stored setting {name} is not one value.")


def differs_from_default(setting: str) -> bool:
    """Whether a setting that is bound has another value than it would have unbound."""
    _, owner, parameter = registry.split(setting)
    default = registry.defaults(registry.matches(owner)[0])[parameter]
    value = bindings.of(setting.rpartition(".")[0])[parameter]
    texts = map(resolved_config.as_text, (default, value))
    return len(set(map(resolved_config.comparable, texts))) > 1
