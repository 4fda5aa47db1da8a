"""Sends a run's scalars to Weights & Biases too. WANDB_* variables choose the entity and mode."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError, extra
from runner.runs.run_directory import RunDirectory

_starting = threading.Lock()  # The first run starts a service, which the others then share.


def library() -> Any:
    return extra("wandb", "wandb")


@contextlib.contextmanager
def opened(
    project: str, directory: RunDirectory, rows: list[Tree]
) -> Iterator[Callable[..., None]]:
    """Yields a function that takes a row. A resume continues the same run there, with no gap."""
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
                name="/".join(directory.root.resolve().parts[-3:]),
                dir=directory.root,
                config=directory.description()["settings"],
                settings=wandb.Settings(console="off", silent=True),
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
