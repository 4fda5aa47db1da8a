"""The paths of a run's files, and reading and writing its run.json."""

from pathlib import Path

from agents.changes import Changes
from replay.disk import storage
from replay.disk.storage import PathLike, Tree
from replay.errors import MissingFileError, SettingError
from runner.config import allowed_changes
from runner.config.resolved_config import ResolvedConfig
from runner.runs import description as schema
from runner.runs import migrate

_SEED_PREFIX = "seed_"
_WEIGHTS_FILE = "weights.{}.safetensors"


class RunDirectory:
    def __init__(self, root: PathLike) -> None:
        self.root = Path(root).expanduser()
        self.run_json = self.root / "run.json"
        self.config = self.root / "config.gin"
        self.metrics = self.root / "metrics.jsonl"
        self.tensorboard = self.root / "tensorboard"
        self.logs = self.root / "logs"
        self.checkpoints = self.root / "checkpoints"
        self.replay = self.root / "replay"
        self.states = self.root / "states"
        self.modules = self.root / "modules"

    @classmethod
    def around(cls, path: PathLike) -> "RunDirectory":
        """The run at `path`, or above it if that is a run's checkpoints folder."""
        directory = cls(path)
        if directory.root.resolve().name == "checkpoints" and not directory.run_json.exists():
            is_named = directory.root.name == "checkpoints"
            return cls((directory.root if is_named else directory.root.resolve()).parent)
        return directory

    @classmethod
    def existing(cls, path: PathLike) -> "RunDirectory":
        with storage.explaining_read_errors(Path(path)):
            directory = cls.around(path)
            is_folder, is_run = directory.root.is_dir(), directory.run_json.exists()
        if not is_folder:
            raise MissingFileError(f"There is no directory {path}.")
        if not is_run:
            inside = sorted(str(found.parent) for found in directory.root.rglob("run.json"))
            hint = f" Runs inside it: {', '.join(inside[:5])}." if inside else ""
            raise MissingFileError(f"{path} is not a run: it has no run.json.{hint}")
        return directory

    def weights(self, iteration: int | str) -> Path:
        """The weights file of an iteration: a number, "init" or "best"."""
        return self.checkpoints / _WEIGHTS_FILE.format(iteration)

    def weights_by_iteration(self) -> dict[int, Path]:
        return storage.numbered_files(self.checkpoints, _WEIGHTS_FILE)

    def description(self) -> Tree:
        """The run's run.json, checked and in today's format."""
        with storage.loaded_json(self.run_json) as stored:
            schema.check(description := migrate.DESCRIPTION_DEFAULTS | stored)
        return migrate.upgraded_description(description)

    def require_same_run(self, config: ResolvedConfig) -> None:
        """Refuses a directory that holds another run, or files that a run would write over."""
        if not self.run_json.exists():
            ours = (
                self.config,
                self.metrics,
                self.tensorboard,
                self.logs,
                self.checkpoints,
                self.replay,
            )
            if taken := [path.name for path in ours if path.exists()]:
                raise SettingError(
                    f"{self.root} has {', '.join(taken)} but no run.json, so it is not a run that "
                    "Levodopa can resume. Choose another --base_dir."
                )
            return
        changes = config.changes_from(self.description()["settings"])
        lines = [
            f"  {name}: was {then}, is now {now}"
            for name, (then, now) in changes.items()
            if allowed_changes.of(name, config.values) < Changes.ON_RESUME
        ]
        if lines:
            raise SettingError(
                "\n".join([f"{self.root} holds a run with other settings:", *lines])
                + f"\nTo resume it, use --gin_files={self.config}. "
                "For a new run, choose another --base_dir."
            )

    def describe(self, description: Tree, config: ResolvedConfig) -> None:
        """Writes run.json and config.gin."""
        whole = {"settings_revision": migrate.REVISION, **description}
        whole |= {"format_version": migrate.FORMAT}
        whole |= {"imports": config.imports, "settings": config.values}
        storage.save_json(self.run_json, whole)
        storage.write_text(self.config, config.text())


def seed_folder(seed: int) -> str:
    """The folder name of one seed's run in a pack or a sweep."""
    return f"{_SEED_PREFIX}{seed}"


def seed_of(folder: Path) -> int | None:
    """The seed in a folder name that `seed_folder` made, or None for any other name."""
    number = folder.name.removeprefix(_SEED_PREFIX)
    return int(number) if number.isdecimal() and number != folder.name else None
