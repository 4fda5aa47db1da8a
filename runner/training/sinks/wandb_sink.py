"""Sends a run's settings and scalar metrics to Weights & Biases, and none of wandb's extras.

The WANDB_* variables choose the entity and the mode.
"""

import contextlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError, extra
from runner.runs import dataset
from runner.runs.run_directory import RunDirectory

# These turn off what wandb would upload by default.
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "git_commit": None,
    "git_remote_url": None,
    "host": "",
    "label_disable": True,  # Labels are read from the main script's comments.
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,  # The command line, paths, the user's name and Slurm's variables.
    "x_disable_stats": True,
    "x_save_requirements": False,
}
# No setting reaches these.
_VARIABLES = {
    "WANDB_DISABLE_WEAVE": "true",  # wandb takes our package `agents` for a library to trace.
    "WANDB_DOCKER": "",  # Or wandb asks Kubernetes for the container's image.
    "WANDB_ERROR_REPORTING": "false",
}

_PATH_SETTINGS = ("Runner.replay_dir", "Runner.init_from")
_ROOTED_PATH = re.compile(r"(?<!\w)[/\\]")  # Finds /data, ~/data and C:\data, but not ALE/Pong.

_starting = threading.Lock()  # The first run starts a service, which the others then share.


def library() -> Any:
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    return extra("wandb", "wandb")


@contextlib.contextmanager
def opened(
    project: str, directory: RunDirectory, rows: list[Tree]
) -> Iterator[Callable[..., None]]:
    """Yields a function that logs a row. A resume continues the same W&B run, with no gap."""
    wandb, id_file = library(), directory.root / "wandb" / "id"
    if not id_file.exists():
        storage.write_text(id_file, uuid.uuid4().hex)
    try:
        with _starting:
            run = wandb.init(
                project=project,
                id=id_file.read_text("ascii"),
                resume="allow",
                reinit="create_new",  # Each seed of a pack is a run of its own.
                name=dataset.run_name(directory),
                dir=directory.root,
                config=_without_paths(directory.description()["settings"]),
                settings=wandb.Settings(silent=True, **_SETTINGS),
            )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {error} Run `wandb login`, set WANDB_MODE=offline, "
            "or unbind Runner.wandb_project."
        ) from None

    def send(row: Tree) -> None:
        scalars = {name: value for name, value in row.items() if isinstance(value, int | float)}
        run.log(scalars, step=row["iteration"], commit=True)

    with run:
        for row in rows[run.step :]:
            send(row)
        yield send


def _without_paths(settings: dict[str, str]) -> dict[str, str]:
    def is_path(name: str, text: str) -> bool:
        return text != "None" if name in _PATH_SETTINGS else bool(_ROOTED_PATH.search(text))

    return {name: "<a path>" if is_path(name, text) else text for name, text in settings.items()}
