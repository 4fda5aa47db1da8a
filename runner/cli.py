"""What the commands share: flags of their own, help, and errors without a traceback."""

import importlib
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import flags

from replay.errors import SettingError, UserError, suggestion
from runner import console

COMMANDS = ("train", "evaluate", "coherence")


class Flags(flags.FlagValues):
    """One command's flags. absl's global set would clash when two commands are imported."""

    def text(self, name: str, description: str, default: str | None = None) -> None:
        flags.DEFINE_string(name, default, description, self)

    def count(
        self, name: str, description: str, default: int | None = None, least: int = 1
    ) -> None:
        flags.DEFINE_integer(name, default, description, least, None, self)

    def switch(self, name: str, description: str) -> None:
        flags.DEFINE_bool(name, False, description, self)

    def gin(self) -> None:
        flags.DEFINE_multi_string("gin_files", [], "A gin file. Repeat it for more.", self)
        example = "A binding, such as Runner.num_envs=8. Repeat it for more."
        flags.DEFINE_multi_string("gin_bindings", [], example, self)


def gin_inputs(options: flags.FlagValues) -> tuple[list[Path], list[str]]:
    return list(map(path, options.gin_files)), list(map(unquote, options.gin_bindings))


def unquote(text: str) -> str:
    """Windows' shell hands over the single quotes that other shells remove."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def path(text: str) -> Path:
    return Path(unquote(text)).expanduser()


def run(
    usage: str | None,
    values: flags.FlagValues,
    command: Callable[[flags.FlagValues], None],
    arguments: Sequence[str] | None,
) -> int:
    """Parses `arguments` (by default the process's), runs the command and returns its status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(_help(usage or "", values))
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
            _parse(values, arguments)
            command(values)
    except UserError as error:
        console.say(f"Error: {error.message}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    try:
        _, *leftovers = values(["levodopa", *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(f"--{error.flagname}", (f"--{name}" for name in values))
        raise SettingError(f"There is no flag --{error.flagname}.{hint} See --help.") from None
    except flags.Error as error:
        raise SettingError(f"{error}. See --help.") from None
    if leftovers:
        raise SettingError(
            f"{leftovers[0]!r} belongs to no flag. Write --flag=value, once for each value, "
            "and put quotes around a value with spaces."
        )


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
