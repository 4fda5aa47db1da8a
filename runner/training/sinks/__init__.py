"""The places that a run's metrics go: metrics.jsonl, Dopamine's logs, TensorBoard and W&B.

The checkpoint holds the rows of the finished iterations, and each sink is a view of them. A sink
catches up with those rows when it is opened, so no stop can leave an iteration out or log it twice.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.runs import metrics
from runner.runs.run_directory import RunDirectory
from runner.training.sinks import wandb_sink
from runner.training.sinks.dopamine_log import DopamineLog
from runner.training.sinks.event_file import EventFile

Sink = Callable[[Tree], None]  # Takes the row of an iteration, once that iteration is saved.


@contextlib.contextmanager
def opened(plan: Plan, directory: RunDirectory, rows: list[Tree]) -> Iterator[Sink]:
    """Opens the run's sinks with the `rows` of its save, and yields one sink that feeds all."""
    metrics.write(directory.metrics, rows)
    log = DopamineLog(directory.logs, rows)
    sinks: list[Sink] = [
        functools.partial(metrics.append, directory.metrics),
        log.append,
        EventFile(directory.tensorboard, rows).append,
    ]

    def send(row: Tree) -> None:
        for sink in sinks:
            sink(row)

    with contextlib.ExitStack() as stack:
        if plan.wandb_project:
            sinks += [stack.enter_context(wandb_sink.opened(plan.wandb_project, directory, rows))]
        yield send
        log.flush()
