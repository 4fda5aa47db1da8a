"""What a replay folder records of its origin, and whether it still holds all of its steps."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from replay.core.machine import usable_cores
from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.dopamine import segment_shards, shards
from replay.dopamine.segment_shards import SegmentHeader
from replay.errors import DamagedFileError, MissingFileError, SettingError
from runner.envs import tasks
from runner.envs.game_names import same_game
from runner.runs import checkpoints
from runner.runs.run_directory import RunDirectory

DESCRIPTION_FILE = "dataset.json"  # Written by runner.collect and runner.export.
COLLECTION_STATE_FILE = "collection.safetensors"


@dataclasses.dataclass(frozen=True)
class Segments:
    """The segments of one task in a run's or a collection's replay."""

    paths: dict[int, Path]  # By number.
    task: str | None  # None if nothing records it.
    is_partial: bool  # The run did not keep all of its steps.


def description(folder: Path) -> Tree:
    """The run.json or dataset.json that describes the replay in `folder`, or {} if none does."""
    owner = _owner(folder)
    if owner.run_json.exists():
        return owner.description()
    if not (path := owner.root / DESCRIPTION_FILE).exists():
        return {}
    with storage.loaded_json(path) as described:
        described["protocol"] = dict(described["protocol"])
    return described


def run_name(run: RunDirectory) -> str:
    """A name for a run in what is shared, such as dqn/Pong/seed_0. It has no part of its path."""
    described = run.description()
    parts = described.get("preset"), described["protocol"]["game"], f"seed_{described.get('seed')}"
    return "/".join(filter(None, parts))


def segments_of(folder: Path, game: str | None) -> Segments:
    """Finds the segments of a game, or of the only one. It refuses a replay with steps missing."""
    paths = {number: shard.path for number, shard in shards.find_shards(folder).items()}
    saved = _saved_segments(folder)
    if absent := sorted(saved - {path.name for path in paths.values()}):
        raise MissingFileError(f"{folder} lacks {', '.join(absent)}. Restore it from a copy.")
    headers = {number: segment_shards.read_header(path) for number, path in paths.items()}
    # A kill during a save leaves a segment's number unused, so only row numbers show a gap.
    held = segment_shards.rows_held(headers.values())
    for env, spans in enumerate(held):
        if len(spans) > 1 and not saved:  # If a save lacks nothing, those rows were never kept.
            raise MissingFileError(
                f"{folder} lacks a segment: none holds rows {spans[0].stop:,} to "
                f"{spans[1].start - 1:,} of environment {env}. Restore it from a copy."
            )

    chosen = {
        number: header
        for number, header in headers.items()
        if not (game and header.game) or same_game(game, header.game)
    }
    if not chosen:
        games = ", ".join(dict.fromkeys(str(header.game) for header in headers.values()))
        raise SettingError(f"{folder} holds {games}, and no steps of {game}. Name one with --game.")
    return Segments(
        {number: header.path for number, header in chosen.items()},
        _only_task(folder, list(chosen.values())),
        is_partial=any(span.start for spans in held for span in spans),
    )


def protocol(folder: Path, label: str | None = None) -> Tree:
    """The environment settings that the replay was played with, or {} if none are recorded.

    `label` names one task of a run that had several.
    """
    recorded = dict(description(folder).get("protocol", {}))
    if recorded.pop("tasks", None) and label:  # The description has those of the first task.
        (task,) = tasks.parse([label])
        variant = {name: getattr(task, name) for name in tasks.VARIANT if name in recorded}
        if not same_game(task.game, recorded["game"]):
            recorded.pop("rom_md5", None)
        recorded |= {"game": task.game, **variant}
    return recorded


def require_all_shards(folder: Path, numbers: list[int]) -> None:
    """Refuses Dopamine shards that are fewer than were exported, or whose numbers have a gap."""
    expected = range(min(numbers), max(numbers) + 1)
    described = description(folder)
    if "shards" in described:
        if not isinstance(described["shards"], int):
            raise MissingFileError(f"The export to {folder} did not finish. Export it again.")
        expected = range(described["shards"])
    if absent := [str(number) for number in expected if number not in numbers]:
        raise MissingFileError(
            f"{folder} lacks shard {', '.join(absent)}. Restore it, or name the shards to train "
            f"on, as in OfflineData.shards = {numbers}."
        )


def verify(found: Iterable[shards.DatasetShard]) -> None:
    """Raises the error of the first shard that lacks a file or is damaged."""
    pool = concurrent.futures.ThreadPoolExecutor(usable_cores())
    try:
        list(pool.map(lambda shard: shard.verify(), found))
    finally:
        pool.shutdown(cancel_futures=True)


def _owner(folder: Path) -> RunDirectory:
    """The directory whose files describe the replay in `folder`."""
    if folder.name != "replay":  # It may be "." or a link. A run's replay/ may be a link too.
        folder = folder.resolve()
    is_inside = folder.name == "replay" and not (folder / DESCRIPTION_FILE).exists()
    return RunDirectory(folder.parent if is_inside else folder)


def _saved_segments(folder: Path) -> set[str]:
    """The segments that the owner's last save names. Only this shows that the last one is gone."""
    owner = _owner(folder)
    if (path := owner.root / COLLECTION_STATE_FILE).exists():
        return archive.files_named(storage.load_tree(path)["replay"])
    if owner.run_json.exists() and checkpoints.has_save(owner):
        with contextlib.suppress(DamagedFileError):  # The segments are good without their saves.
            if state := checkpoints.read_newest(owner):
                return archive.files_named(state["agent"]["replay"])
    return set()


def _only_task(folder: Path, headers: list[SegmentHeader]) -> str | None:
    labels = [header.task for header in headers if header.task]
    # A segment that names only its game may hold any of the run's tasks of that game.
    recorded = description(folder).get("protocol", {})
    cycled = recorded.get("tasks", [tasks.of_protocol(recorded).label] if recorded else [])
    for game in {header.game for header in headers if header.game and not header.task}:
        labels += [label for label in cycled if tasks.game_of(label) == game] or [game]
    found = list(dict.fromkeys(labels))
    if len(found) > 1:
        raise SettingError(
            f"{folder} mixes steps of {', '.join(found)}, and a dataset has one task. Choose a "
            "game with --game, or record one mode with runner.collect."
        )
    return found[0] if found else None
