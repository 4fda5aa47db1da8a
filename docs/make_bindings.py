"""Writes bindings.md from the code: `python -m docs.make_bindings`."""

import collections
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin

from agents.changes import without_mark
from agents.settings import accepted
from runner.config import registry, resolved_config
from runner.run_experiment import load_gin_configs

INTRODUCTION = """# Every binding

`python -m docs.make_bindings` writes this page from the code. These are the defaults: a preset
changes some, and `--dry_run` prints what a run will use. Steps and periods count agent steps over
all environments. Where several classes share settings, bind them on the class that the run uses.
"""


def page() -> str:
    load_gin_configs([])
    rows: dict[Any, dict[str, str]] = collections.defaultdict(dict)
    names: dict[Any, dict[str, None]] = collections.defaultdict(dict)
    for name in sorted(registry.all_names(), key=str.lower):
        target = gin.get_configurable(name)
        if target.__module__.split(".")[0] not in ("agents", "runner"):
            continue
        signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
        for setting, default in registry.defaults(registry.matches(name)[0]).items():
            parents = getattr(target, "__mro__", ())
            home = next((c for c in parents if setting in inspect.get_annotations(c)), target)
            cells = [f"`{setting}`", f"`{resolved_config.as_text(default)}`"]
            cells += [
                accepted(without_mark(signature.parameters[setting].annotation)),
                _comment(home, setting),
            ]
            rows[home][setting] = f"| {' | '.join(cells)} |".replace("|  |", "| |")
            names[home][name] = None
    return INTRODUCTION + "".join(_sections(rows, names))


def _sections(rows: dict[Any, dict[str, str]], names: dict[Any, dict[str, None]]) -> Iterator[str]:
    for home in sorted(
        rows,
        key=lambda home: (
            -len(names[home]) * _is_shared(home),
            "Runner" not in names[home],
            home.__module__,
        ),
    ):
        title, users = next(iter(names[home])), ", ".join(f"`{name}`" for name in names[home])
        if _is_shared(home):
            yield f"\n## {home.__name__}\n\nFor {users}.\n"
        else:
            yield f"\n## {title}\n"
        if not _is_shared(home) and (text := inspect.getdoc(home)):
            yield f"\n{text}\n"
        yield "\n| Setting | Default | Takes | Note |\n|---|---|---|---|\n"
        yield "\n".join(rows[home].values()) + "\n"


def _is_shared(home: Any) -> bool:
    return registry.name_of(home) is None


def _comment(home: Any, setting: str) -> str:
    """On the setting's line, or on the line above."""
    found = re.search(
        rf"(?m)(?:^ +# (.*)\n)? +{setting}: [^#\n]*(?:# (.*))?", inspect.getsource(home)
    )
    return (found[1] or found[2] or "") if found else ""


if __name__ == "__main__":
    Path(__file__).with_name("bindings.md").write_text(page(), "utf-8")
