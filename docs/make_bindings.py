"""Writes bindings.md from the code: `python -m docs.make_bindings`."""

import collections
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents import AuxiliaryModule, Changes
from agents.settings import accepted
from runner.config import allowed_changes, inheritance, registry, resolved_config
from runner.run_experiment import load_gin_configs

INTRODUCTION = """# Every binding

```
Runner.num_envs = 8
RainbowAgent.update_horizon = 5
Agent.gamma = 0.997
Network.layer_norm = True
```

A binding is a section's name, a dot and a setting, unless the section lists other names to bind
it on. `Agent.` and `Network.` stand for whichever agent or network the run builds, so one gin
file can [add to any preset](training.md#your-own-gin-file). A class's own section gives its
further settings, and the defaults that it changes.

The values are defaults. A preset changes some, and `--dry_run` prints what a run will use. Steps
and periods count agent steps over all environments.

| May change | Once a run has started, the setting can take another value |
|---|---|
| on a resume | When the run is [resumed](runs.md#settings-on-a-resume) or forked |
| on a fork | Only in [a fork](forks.md#forks) of the run |
| never | Only in a new run |

`python -m docs.make_bindings` writes this page from the code.
"""
HEADER = "| Setting | Default | Takes | May change | Note |\n|---|---|---|---|---|"
WHEN = {Changes.NEVER: "never", Changes.ON_FORK: "on a fork", Changes.ON_RESUME: "on a resume"}

# For each class or function that declares settings: each setting, and the names that take it.
Owners = dict[Any, dict[str, list[str]]]


def page() -> str:
    load_gin_configs([])
    owners = _owners()
    homes = sorted(owners, key=lambda home: _place(home, owners[home]))
    return "\n".join([INTRODUCTION, *(part for h in homes for part in _section(h, owners[h]))])


def _owners() -> Owners:
    owners: Owners = collections.defaultdict(dict)
    for name in sorted(registry.all_names(), key=str.lower):
        if full_name := registry.ours(name):
            target = registry.target(full_name)
            for setting in registry.defaults(full_name):
                home = next(_declaring(target, setting), target)
                owners[home].setdefault(setting, []).append(name)
    return owners


def _declaring(target: Any, setting: str) -> Iterator[type]:
    """The classes that declare a setting, from `target` up to its furthest parent."""
    return (c for c in getattr(target, "__mro__", ()) if setting in inspect.get_annotations(c))


def _base_of(home: Any) -> str | None:
    """`Agent` or `Network`, if a binding on that name reaches the settings of `home`."""
    parents = getattr(home, "__mro__", ())
    return next((base for base, kind in inheritance.BASES.items() if kind in parents), None)


def _place(home: Any, settings: dict[str, list[str]]) -> tuple[Any, ...]:
    """Sorts the sections: the runner, the agents, the networks, and then the rest."""
    name, base = registry.name_of(home), _base_of(home)
    shared_by = 0 if name else max(map(len, settings.values()))
    return name != "Runner", base is None, base, -shared_by, (name or home.__name__).lower()


def _section(home: Any, settings: dict[str, list[str]]) -> Iterator[str]:
    name, base = registry.name_of(home), _base_of(home)
    users = [
        user
        for user in sorted(registry.all_names(), key=str.lower)
        if registry.ours(user) and home in inspect.getmro(_class(user))
    ]
    if name:
        yield f"## {name}\n"
        if text := inspect.getdoc(home):
            yield f"{text}\n"
    else:
        yield f"## {base if home in inheritance.BASES.values() else home.__name__}\n"
    if base:
        yield f"Bind these on {_listed([base, *users])}.\n"
    order = [*inspect.get_annotations(home), *settings]
    rows = (_row(home, each, settings[each], users) for each in sorted(settings, key=order.index))
    yield "\n".join([HEADER, *rows, ""])


def _class(name: str) -> type:
    target = registry.target(registry.ours(name))
    return target if isinstance(target, type) else object


def _row(home: Any, setting: str, takers: list[str], users: list[str]) -> str:
    parameter = registry.parameters(registry.ours(takers[0]))[setting]
    # An unmarked setting of an auxiliary loss follows the setting that refers to that loss.
    is_loss = issubclass(_class(takers[0]), AuxiliaryModule)
    referrers = {"DQNAgent.auxiliary_losses": f"[@{takers[0]}()]"} if is_loss else {}
    comments = (_comment(each, setting) for each in [home, *_declaring(home, setting)])
    note = next(filter(None, comments), "")
    if refusing := [u for u in users if setting not in registry.defaults(registry.ours(u))]:
        note += f" Not a setting of {_listed(refusing)}."
    cells = [
        f"`{setting}`",
        f"`{resolved_config.as_text(parameter.default)}`",
        accepted(parameter.annotation).replace(" (no quotes or brackets)", ""),
        WHEN[allowed_changes.of(f"{takers[0]}.{setting}", referrers)],
        note,
    ]
    return re.sub(" +", " ", f"| {' | '.join(cells)} |")


def _listed(names: list[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def _comment(home: Any, setting: str) -> str:
    """The comment on the lines above a setting, or else the one on its own line."""
    pattern = rf"(?m)((?:^ +# .*\n)*)^ +{setting}: [^#\n]*(?:# (.*))?"
    found = re.search(pattern, inspect.getsource(home))
    return " ".join(re.findall("# (.*)", found[1])) or found[2] or "" if found else ""


if __name__ == "__main__":
    Path(__file__).with_name("bindings.md").write_text(page(), "utf-8")
