"""Prints a command's messages, warnings and progress."""

import contextlib
import contextvars
import datetime
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

import rich.console
import rich.progress
import rich.table

_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_BARS = 0.25
_said: list[set[str]] = []
_prefix = contextvars.ContextVar("prefix", default="")
_shared_bar: contextvars.ContextVar[rich.progress.Progress | None]
_shared_bar = contextvars.ContextVar("shared_bar", default=None)


class _SurvivingStream:
    """A text stream that discards its output once its pipe or terminal has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        # When logging is reconfigured, as by submitit, absl closes a stream unequal to sys.stderr.
        return self._stream == other

    def __hash__(self) -> int:
        return hash(self._stream)

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            with Path(os.devnull).open("w") as nowhere:  # Python flushes once more at exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _surviving(stream: TextIO | None) -> TextIO | None:
    return stream and cast(TextIO, _SurvivingStream(stream))


@contextlib.contextmanager
def surviving_closed_streams() -> Iterator[None]:
    """A block in which `| head` or a hang-up stops no work, whoever's code prints."""
    with (
        contextlib.redirect_stdout(_surviving(sys.stdout)),
        contextlib.redirect_stderr(_surviving(sys.stderr)),
    ):
        try:
            yield
        finally:
            print(end="", flush=True)


def say(message: str) -> None:
    """Prints a line of status to stderr, which leaves stdout to results."""
    if not any(message in said for said in _said):
        # One write, so that two threads' lines stay apart.
        print(f"{_prefix.get()}{message}\n", end="", file=_surviving(sys.stderr), flush=True)
    for said in _said:
        said.add(message)


@contextlib.contextmanager
def once_each() -> Iterator[None]:
    """A block in which no message is repeated."""
    _said.append(set())
    try:
        yield
    finally:
        _said.pop()


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """A block in which this thread's lines, and its progress, begin with `label`."""
    token = _prefix.set(f"{label}: ")
    try:
        yield
    finally:
        _prefix.reset(token)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:,.0f} MB"


# Gives the fraction that is done, and a line of text.
Status = Callable[[], tuple[float, str]]


@contextlib.contextmanager
def one_display() -> Iterator[rich.progress.Progress]:
    """A block in which all progress bars share one display, those of a pack's threads included."""
    if bar := _shared_bar.get():
        yield bar
        return
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=12),
        # A plain column wraps in a narrow terminal, where the default would cut off the time left.
        rich.progress.TextColumn(
            "{task.description}", markup=False, table_column=rich.table.Column()
        ),
        console=console,
        auto_refresh=False,
        transient=True,
    )
    token = _shared_bar.set(bar)
    try:
        # Not in a notebook, where a bar would need ipywidgets.
        with bar if console.is_interactive else contextlib.nullcontext():
            yield bar
    finally:
        _shared_bar.reset(token)


@contextlib.contextmanager
def progress(status: Status) -> Iterator[Callable[[], None]]:
    """Yields a cheap function to call often. It draws a bar, or off a terminal writes lines."""
    with one_display() as bar:
        task, is_live = bar.add_task("", total=1.0), bar.console.is_interactive
        period = _SECONDS_BETWEEN_BARS if is_live else _SECONDS_BETWEEN_LINES
        due = time.monotonic() + period

        def tick() -> None:
            nonlocal due
            if time.monotonic() < due:
                return
            due = time.monotonic() + period
            fraction, text = status()
            if is_live:
                bar.update(task, completed=fraction, description=_prefix.get() + text, refresh=True)
            else:
                say(text)

        try:
            yield tick
        finally:
            bar.remove_task(task)
