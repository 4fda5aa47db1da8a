"""The metric sinks of a run. A new one is a line in `opened`."""

import contextlib
from collections.abc import Callable, Iterator

from replay.disk.storage import Tree
from runner.config.plan import Plan
from runner.output import metrics, wandb_sink
from runner.runs.run_directory import RunDirectory

Sink = Callable[[Tree], None]  # Takes the row of an iteration, once that is saved.


@contextlib.contextmanager
def opened(plan: Plan, directory: RunDirectory, rows: list[Tree]) -> Iterator[Sink]:
    """All the run's sinks as one. Each first catches up with the `rows` of the save."""
    with contextlib.ExitStack() as stack:
        files = metrics.MetricsWriter(directory, rows)
        sinks: list[Sink] = [files.append]
        if plan.wandb_project:
            sinks += [stack.enter_context(wandb_sink.opened(plan.wandb_project, directory, rows))]

        def send(row: Tree) -> None:
            for sink in sinks:
                sink(row)

        yield send
        files.finish()
