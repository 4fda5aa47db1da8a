"""Parses a command's flags, prints its help, and shows its errors without a traceback."""

import importlib
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import flags

from replay.errors import SettingError, UserError, suggestion
from runner import startup
from runner.output import console
from runner.process import prepare_process

COMMANDS = ("train", "evaluate", "coherence", "sweep", "report", "export", "collect")
MAX_RUNS = 50_000


class Flags(flags.FlagValues):
    """One command's flags. absl's global set would clash when two commands are imported.

    A flag is read as an attribute, so none may have the name of a method.
    """

    def texts(self, name: str, description: str) -> None:
        flags.DEFINE_multi_string(name, [], f"{description} Repeat it for more.", self)

    def text(self, name: str, description: str, default: str | None = None) -> None:
        flags.DEFINE_string(name, default, description, self)

    def count(
        self, name: str, description: str, default: int | None = None, least: int = 1
    ) -> None:
        flags.DEFINE_integer(name, default, description, least, None, self)

    def switch(self, name: str, description: str) -> None:
        flags.DEFINE_bool(name, False, description, self)

    def code(self) -> None:
        self.switch("trust_code", "Execute the run's own code: its copies of the modules it needs.")

    def gin(self) -> None:
        self.texts("gin_files", "A gin file.")
        self.texts("gin_bindings", "A binding, such as Runner.num_envs=8.")


def gin_inputs(options: flags.FlagValues) -> tuple[list[Path], list[str]]:
    return list(map(path, options.gin_files)), list(map(unquote, options.gin_bindings))


def unquote(text: str) -> str:
    """The text without the quotes around it, which Windows' shell hands over."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def file_name(text: str) -> str:
    """`text` as a file name, without characters that a file system or a shell would interpret."""
    return re.sub(r"[^\w+.-]|^[.-]", "_", text)


def seeds(text: str) -> list[int]:
    """The seeds that a list of numbers and ranges names, such as "0-4,10"."""
    ranges = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        if not ends or not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise SettingError(f"--seeds is {text!r}, and must be like 0,1,2 or 0-4.")
        ranges.append(numbers)
    if (count := sum(map(len, ranges))) > MAX_RUNS:
        raise SettingError(
            f"--seeds makes {count:,} runs, and the limit is {MAX_RUNS:,}. Split it."
        )
    return list(dict.fromkeys(seed for numbers in ranges for seed in numbers))


def config_name(gin_files: Sequence[Path]) -> str:
    return file_name("+".join(file.stem for file in gin_files) or "bindings")


def path(text: str) -> Path:
    return Path(unquote(text)).expanduser()


@console.surviving_closed_streams()
def run(
    usage: str | None,
    values: flags.FlagValues,
    command: Callable[..., None],
    arguments: Sequence[str] | None,
    *,
    takes_paths: bool = False,
) -> int:
    """Parses `arguments` (by default the process's), runs the command and returns its status.

    `command` is given the flags and, if it `takes_paths`, each other argument.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(_help(usage or "", values))
        return 0
    try:
        startup.imports_are_done()
        prepare_process()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
            command(values, *map(path, _parse(values, arguments, takes_paths)))
    except UserError as error:
        console.say(f"Error: {error.message}")
        return 1
    except KeyboardInterrupt:
        return startup.INTERRUPTED
    return 0


def _parse(values: flags.FlagValues, arguments: Sequence[str], takes_paths: bool) -> list[str]:
    try:
        _, *leftovers = values(["levodopa", *arguments])
    except flags.Error as error:
        raise SettingError(f"{error} (see --help)") from None
    if leftovers and not takes_paths:
        raise SettingError(
            f"{leftovers[0]!r} belongs to no flag. Write --flag=value, once for each value, "
            "and put quotes around a value with spaces."
        )
    return leftovers


def _help(usage: str, values: flags.FlagValues) -> str:
    lines = [usage.strip(), "", "Flags:"]
    for name in values:
        flag = values[name]
        default = "" if flag.default in (None, []) or flag.boolean else f" Default: {flag.default}."
        lines += [f"  --{name}", textwrap.indent(textwrap.fill(flag.help + default, 72), " " * 6)]
    return "\n".join(lines)


def main() -> int:
    """`levodopa <command>` is `python -m runner.<command>`."""
    name, *arguments = sys.argv[1:] or [""]
    if name not in COMMANDS:
        console.say(
            f"Usage: levodopa {{{','.join(COMMANDS)}}} [--help]{suggestion(name, COMMANDS)}"
        )
        return 0 if name in ("-h", "--help") else 1
    status: int = importlib.import_module(f"runner.{name}").main(arguments)
    return status
