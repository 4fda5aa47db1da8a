"""Groups' labels: the user's own, or their preset and the settings that tell them apart."""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from replay.errors import SettingError
from runner.config.resolved_config import comparable
from runner.reporting.groups import FORK, Group, group, identity_of
from runner.reporting.runs import UNSET, Run


def labelled_groups(runs: list[Run], labels: Mapping[str, str], notes: list[str]) -> list[Group]:
    """`labels` names the runs in a folder, or the group of a default label. Those come first."""
    if not all(name.strip() for name in labels.values()):
        raise SettingError("A group's name cannot be empty.")
    folders = {key: Path(key).expanduser().resolve() for key in labels if key}
    used: set[str] = set()
    named = []
    for run in runs:
        source = Path(run.source).resolve() if folders else Path()
        if around := [key for key, folder in folders.items() if source.is_relative_to(folder)]:
            used.update(around)
            innermost = max(around, key=lambda key: len(folders[key].parts))
            run = dataclasses.replace(run, name=labels[innermost])
        named.append(run)
    return _renamed(_labelled(group(named, notes)), labels, used)


def _labelled(groups: list[Group]) -> list[Group]:
    """Each gets its name, and the settings that tell it from the others of that name."""
    by_name = collections.defaultdict(list)
    for place, each in enumerate(groups):
        presets = sorted({run.preset for run in each.runs if run.preset})
        by_name[each.runs[0].name or " / ".join(presets) or each.runs[0].agent].append(place)
    labels: dict[int, str] = {}
    for name, places in by_name.items():
        is_whole_name = len(places) == 1 and groups[places[0]].runs[0].name
        details = [[]] if is_whole_name else _details([groups[place] for place in places])
        labels |= {p: ", ".join([name, *own]) for p, own in zip(places, details, strict=True)}
    return [dataclasses.replace(each, label=labels[place]) for place, each in enumerate(groups)]


def _details(groups: list[Group]) -> list[list[str]]:
    """What follows the name that these groups share. Forks leave their parents' labels alone."""
    forks = [each.runs[0].fork for each in groups]
    settings = [
        {"create_agent.agent_name": g.runs[0].agent} | identity_of(g.runs[0]) for g in groups
    ]
    names = ["create_agent.agent_name", *dict.fromkeys(n for g in groups for n in g.settings)]
    parents = [own for own, fork in zip(settings, forks, strict=True) if not fork]
    shown = _distinguishing_settings(parents, names)

    # A part that a fork adds brings all its settings along, and they would swamp the label.
    changed = [
        [name for name, sides in fork.changes.items() if UNSET not in sides] if fork else []
        for fork in forks
    ]
    chosen = [list(dict.fromkeys([*shown, *own])) for own in changed]
    alike = collections.defaultdict(list)
    for place, (own, its_names) in enumerate(zip(settings, chosen, strict=True)):
        alike[own.get(FORK), *((name, own.get(name)) for name in its_names)].append(place)
    for places in alike.values():
        more = _distinguishing_settings([settings[place] for place in places], names)
        for place in places:
            chosen[place] += more

    short = {name: name.rsplit(".", 1)[-1] for own in chosen for name in own}
    counts = collections.Counter(short.values())
    details = []
    for own, its_names, fork in zip(settings, chosen, forks, strict=True):
        texts = [
            f"{short[n] if counts[short[n]] == 1 else n}={own.get(n, UNSET)}" for n in its_names
        ]
        if fork:
            texts.insert(len(shown), f"fork at {fork.iteration}")
        details.append(texts)
    return details


def _renamed(groups: list[Group], labels: Mapping[str, str], folders: set[str]) -> list[Group]:
    defaults = [each.label for each in groups]
    if unknown := [key for key in labels if key not in folders and key not in defaults]:
        raise SettingError(
            f"{unknown[0]!r} is neither a folder of these runs nor a group's label. "
            f"The labels are {'; '.join(map(repr, defaults))}."
        )
    names = list(labels.values())
    renames = {key: name for key, name in labels.items() if key not in folders}
    groups = [dataclasses.replace(g, label=renames.get(g.label, g.label)) for g in groups]
    for label, count in collections.Counter(each.label for each in groups).items():
        if count > 1:
            raise SettingError(f"{count} groups with different settings would be called {label!r}.")

    def place(each: Group) -> int:
        return next(
            (names.index(n) for n in (each.label, each.runs[0].name) if n in names), len(names)
        )

    return sorted(groups, key=place)


def _distinguishing_settings(settings: list[dict[str, str]], names: list[str]) -> list[str]:
    """The fewest of `names` that tell the groups apart, as far as they can."""

    def kinds(chosen: list[str]) -> int:
        return len({tuple(comparable(own.get(name, UNSET)) for name in chosen) for own in settings})

    chosen: list[str] = []
    while kinds(chosen) < kinds(names):
        chosen.append(max(names, key=lambda name: kinds([*chosen, name])))
    return chosen
