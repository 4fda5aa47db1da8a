"""The file in which `runner.train` tells a sweep which of its seeds failed, and why."""

from collections.abc import Mapping
from pathlib import Path

from replay.disk import storage
from replay.errors import UserError

Failures = dict[int | None, str]  # By seed. None stands for every seed of the process.


def write(path: Path, errors: Mapping[int, BaseException], of_process: BaseException) -> None:
    """Records the errors of single seeds or, if there are none, the one that ended the process."""
    by_seed: list[tuple[int | None, BaseException]] = [*errors.items()] or [(None, of_process)]
    storage.save_json(path, {"failures": [(seed, _describe(error)) for seed, error in by_seed]})


def read(path: Path) -> Failures:
    """Returns {} if the process wrote no file, as when it was killed."""
    if not path.exists():
        return {}
    with storage.loaded_json(path) as saved:
        return dict(saved["failures"])


def _describe(error: BaseException) -> str:
    if isinstance(error, UserError):
        return error.message
    # Later lines hold the call stacks that gin and JAX append, which are in the log.
    return f"{type(error).__name__}: {error}".splitlines()[0]
