"""Sorts groups into sets that played by the same rules, and so may share a ranking and a panel."""

import collections
import dataclasses

from replay.disk.storage import Tree
from runner.reporting import atari100k
from runner.reporting.grouping.groups import Group
from runner.reporting.notes import Notes, Topic
from runner.reporting.runs import ATARI, BENCHMARKS, UNSET, Run

_NOT_RECORDED = "no recorded protocol"


@dataclasses.dataclass
class ComparableGroups:
    """Groups of one benchmark, no two of which have different protocols on any game."""

    benchmark: str
    groups: list[Group]
    protocols: dict[str, Tree]  # By game. It lacks the games on which none is recorded.
    name: str = ""  # What tells it from the benchmark's other sets, such as "frame_skip=8".

    def differences(self, protocols: dict[str, Tree], *, partial: bool = False) -> list[str]:
        """The entries in which `protocols` differ. `partial` ones record only some entries."""
        found = {
            name
            for game, theirs in protocols.items()
            if (ours := self.protocols.get(game)) is not None
            for name in (theirs.keys() if partial else theirs.keys() | ours.keys())
            if ours.get(name) != theirs.get(name)
        }
        return sorted(found)

    def add(self, group: Group) -> None:
        self.groups.append(group)
        self.protocols = _protocols(group) | self.protocols


def comparable_sets(groups: list[Group]) -> list[ComparableGroups]:
    """Sorts the groups by benchmark and protocol. Sets of published runs alone come last."""
    sets = []
    for benchmark in BENCHMARKS:
        parts = [part for group in groups if (part := group.within(benchmark)).games]
        sets += _named(_split(benchmark, parts))
    return sorted(sets, key=lambda each: all(g.runs[0].is_published for g in each.groups))


def panels(groups: list[Group]) -> dict[str, dict[str, list[Run]]]:
    """The runs that may share axes, by the panel's title and then by group."""
    sets = comparable_sets(groups)
    has_both = {ATARI, atari100k.NAME} <= {each.benchmark for each in sets}
    by_game: dict[str, list[tuple[Tree, dict[str, list[Run]]]]] = collections.defaultdict(list)
    for each in sets:
        is_apart = has_both and each.benchmark == atari100k.NAME
        for game in dict.fromkeys(game for group in each.groups for game in group.games):
            title = f"{game} ({atari100k.NAME})" if is_apart else game
            protocol = each.protocols.get(game, {})
            if protocol not in [known for known, _ in by_game[title]]:
                by_game[title].append((protocol, {}))
            runs = next(runs for known, runs in by_game[title] if known == protocol)
            runs |= {group.label: group.games[game] for group in each.groups if game in group.games}
    found = {}
    for title, variants in sorted(by_game.items()):
        for protocol, runs in variants:
            others = [other for other, _ in variants if other and other != protocol]
            names = {
                n for other in others for n in other | protocol if other.get(n) != protocol.get(n)
            }
            entries = ", ".join(f"{name}={protocol.get(name, UNSET)}" for name in sorted(names))
            detail = entries if protocol else others and _NOT_RECORDED
            found[f"{title} ({detail})" if detail else title] = runs
    return found


def describe(sets: list[ComparableGroups], notes: Notes) -> None:
    """Notes which groups are kept apart, and which are compared on an unknown protocol."""
    if {ATARI, atari100k.NAME} <= {each.benchmark for each in sets}:
        notes.add(Topic.KEPT_APART, "Atari 100k has another protocol than the other Atari runs.")
    for each in sets:
        if each.name:
            labels = "; ".join(group.label for group in each.groups)
            notes.add(
                Topic.KEPT_APART,
                f"These are compared only with each other, as they have {each.name}: {labels}.",
            )
        unknown = [group.label for group in each.groups if not _protocols(group)]
        if unknown and each.protocols:
            notes.add(Topic.INPUTS, f"The files of {'; '.join(unknown)} record no protocol.")


def _protocols(group: Group) -> dict[str, Tree]:
    return {game: runs[0].protocol for game, runs in group.games.items() if runs[0].protocol}


def _split(benchmark: str, groups: list[Group]) -> list[ComparableGroups]:
    """Splits one benchmark's groups. Published ones join every set that agrees with them."""
    sets: list[ComparableGroups] = []
    for group in sorted(groups, key=lambda g: (not _protocols(g), g.runs[0].is_published)):
        protocols, is_published = _protocols(group), group.runs[0].is_published
        fitting = [each for each in sets if not each.differences(protocols, partial=is_published)]
        if not protocols and len(fitting) > 1:  # It cannot have followed them all.
            fitting = [each for each in sets if not each.protocols]
        if not fitting:
            sets.append(ComparableGroups(benchmark, [], {}))
            fitting = sets[-1:]
        for each in fitting if is_published else fitting[:1]:
            each.add(group)
    order = [group.label for group in groups]
    for each in sets:
        each.groups.sort(key=lambda group: order.index(group.label))
    return sets


def _named(sets: list[ComparableGroups]) -> list[ComparableGroups]:
    """Names each of one benchmark's sets by the entries in which it differs from the others."""
    for each in sets if len(sets) > 1 else ():
        entries = {
            f"{name}={protocol.get(name, UNSET)}": None
            for game, protocol in each.protocols.items()
            for other in sets
            for name in other.differences({game: protocol})
        }
        each.name = ", ".join(entries) or _NOT_RECORDED
    counts = collections.Counter(each.name for each in sets)
    for each in sets:
        if counts[each.name] > 1:  # They have the same values on different games.
            each.name += f" as in {each.groups[0].label}"
    return sets
