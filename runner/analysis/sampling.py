"""Draws an analysis's states from a replay, all from one task."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.dopamine import shards
from replay.errors import SettingError, UserError, first_that_opens
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner.analysis import states
from runner.analysis.saved_run import SavedRun, tasks_played
from runner.analysis.states import States
from runner.envs import game_names, tasks
from runner.output import console
from runner.runs import metrics
from runner.runs.replay_folder import ReplayChoice, require_action
from runner.runs.run_directory import RunDirectory


def sample(
    choice: ReplayChoice,
    run: SavedRun,
    *,
    count: int,
    num_buffers: int,
    replay_capacity: int,
    seed: int,
) -> States:
    """Draws `count` transitions without replacement, or all if there are fewer."""
    agent, found = run.agent, shards.find_shards(choice.folder)
    task, suffixes = _choose_task(choice, found, run)

    def open_by(suffix: int) -> FixedReplayBuffer:
        """Opens the replay with the observation type of one shard."""
        return FixedReplayBuffer(
            choice.folder,
            suffix if choice.newest_only else suffixes,
            agent.frame_shape,
            agent.state_shape[-1],
            replay_capacity,
            count,
            observation_dtype=found[suffix].layout().dtype_for(agent.observation_dtype),
            seed=seed,
            num_buffers=num_buffers,
            update_horizon=None,
            verify_first=True,
        )

    replay = first_that_opens(open_by, suffixes[::-1], console.warn if choice.newest_only else None)
    # Frequent saves make segments that are far smaller than a dataset's shards.
    is_own = any(shard.is_segment for shard in found.values())
    while is_own and replay.count_transitions() < count and num_buffers < len(suffixes):
        num_buffers *= 2
        replay.reload_buffer(num_buffers)
    count = min(count, replay.count_transitions())
    if not count:
        raise SettingError(f"The rows read from {choice.folder} make no whole transition.")

    indices = np.random.default_rng(seed).choice(replay.valid_indices, count, replace=False)

    def read(chunk: np.ndarray) -> dict[str, np.ndarray]:
        batch = replay.sample_transition_batch(indices=chunk)
        batch.next_state[batch.terminal != 0] = 0
        return {name: getattr(batch, name) for name in states.ARRAYS}

    drawn = states.from_chunks(map(read, states.chunks(indices)), task, replay.update_horizon)
    require_action(drawn.action.max(), agent, choice.folder)
    return drawn


def _choose_task(
    choice: ReplayChoice, found: Mapping[int, shards.DatasetShard], run: SavedRun
) -> tuple[str, list[int]]:
    """The name of the task to draw from, and the suffixes of the shards that hold it.

    That is the task that --game names, or else the one that the replay's run trained on last.
    """
    played = _tasks_of_owner(choice.folder)
    by_task: dict[str, list[int]] = {}
    mixed = set()  # Games with segments that do not say which of several modes they hold.
    for suffix, shard in found.items():
        game, task = _recorded_names(shard)
        modes = [each for each in played if tasks.game_of(each) == game]
        if not task and len(modes) > 1:
            mixed.add(str(game))
        elif name := task or (modes[0] if modes else game):
            by_task.setdefault(name, []).append(suffix)

    if not by_task and not mixed:  # Dopamine's shards record no game, so only their path tells.
        own_part = Path(os.path.relpath(choice.folder, run.root))
        was_trained_on = run.dataset and choice.folder.is_relative_to(run.dataset)
        if named := choice.game or (None if was_trained_on else game_names.game_in_path(own_part)):
            run.require_game(named, choice.folder, is_guess=not choice.game)
        return run.game or named or "", list(found)

    for name in [run.task] if run.task else [*played[::-1], *reversed(by_task)]:
        if name in by_task and run.may_have_played(tasks.game_of(name)):
            return name, by_task[name]
    if not mixed and not run.task:
        run.require_game(", ".join(by_task), choice.folder)
    held = [*by_task, *(f"{game} in modes that it does not tell apart" for game in sorted(mixed))]
    raise SettingError(
        f"{choice.folder} has no states that are known to be of {run.task or 'one task'}. It holds "
        f"{', '.join(held)}. Record some with runner.collect --game, and pass --replay_dir."
    )


def _tasks_of_owner(folder: Path) -> list[str]:
    """The tasks of the run that wrote the replay in `folder`, if a run did. The latest is last."""
    run = RunDirectory(folder.resolve().parent)
    try:
        return tasks_played(run.description()["protocol"], metrics.read(run.metrics))
    except UserError:
        return []


def _recorded_names(shard: shards.DatasetShard) -> tuple[str | None, str | None]:
    """The game and the task in a segment's header."""
    if shard.is_segment:
        try:
            header = storage.read_header(shard.path)["values"]
            return header.get("game"), header.get("task")
        except UserError as error:
            console.warn(f"{error.message} No state is drawn from it.")
    return None, None
