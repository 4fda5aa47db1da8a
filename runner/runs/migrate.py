"""Upgrades what earlier releases stored, as it is read. No other module knows formats 1 and 2.

`upgraded_description` is for run.json, `upgraded_statements` for config.gin, and `upgraded_save`
for every state file. `CHANGES` lists the defaults and presets that have changed.
"""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from agents import saves
from agents.agent import BaseAgent
from agents.networks.images import has_channels_first
from agents.stores.staged import InFlight
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import storage
from replay.disk.archive import ReplayArchive
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, UserError
from runner.config import registry
from runner.config.gin_statements import Binding, Import, Reference, Statement, replace_names
from runner.output import console

FORMAT = storage.NEWEST_FORMAT  # The format of run.json and of state files.
REVISION = 3  # The revision of the defaults and presets. A release that adds to CHANGES raises it.


# Settings


class Change(NamedTuple):
    """A setting whose default, or whose value in `preset`, is no longer what older runs had."""

    binding: str
    earlier: str  # As config.gin writes it.
    preset: str | None = None
    matters: Callable[[Tree], bool] = lambda description: True  # Given a run's run.json.
    revision: int = 1  # The first revision that has the change.


def _may_scale_otherwise(description: Tree) -> bool:
    spaces = description["spaces"]
    is_atari = "rom_md5" in description["protocol"] and spaces["observation_dtype"] == "uint8"
    return len(spaces["observation_shape"]) > 1 and not is_atari


def _may_have_channels_first(description: Tree) -> bool:
    return has_channels_first(description["spaces"]["observation_shape"]) is not False


def _has_a_cap(description: Tree) -> bool:
    return "Runner.max_steps_per_episode" in description["settings"]


def _plays_seaquest(description: Tree) -> bool:
    protocol = description["protocol"]
    return "Seaquest-MinAtar" in (protocol["game"], *(protocol.get("tasks") or ()))


def _has_no_weight_counts(description: Tree) -> bool:
    return description["settings"].get("create_optimizer.count_per") != "'weight'"


def _left_out_steps(description: Tree) -> bool:
    """Whether the run had n-step returns outside Atari, which skipped steps at a truncation."""
    horizons = (text for name, text in description["settings"].items() if "update_horizon" in name)
    return "rom_md5" not in description["protocol"] and not set(horizons) <= {"1", "None"}


# A run stores every setting, and a resume keeps those that nothing binds. So a changed default
# needs an entry only if older runs lack the setting, and a changed preset always needs one.
CHANGES = [
    Change("create_agent.pixel_range", "(0, 255)", matters=_may_scale_otherwise),
    Change("create_agent.channels_first", "False", matters=_may_have_channels_first),
    Change("create_optimizer.count_per", "'optimizer'", "dqn_resets.gin"),
    Change("ReDo.period", "1000", "dqn_redo.gin"),
    Change("ReDo.batch_size", "64", "dqn_redo.gin"),
    Change("PQNAgent.epsilon_eval", "0.001", "pqn.gin"),
    Change("PrioritizedReplayBuffer.priority_beta", "0.0", "btr.gin"),
    Change("PrioritizedReplayBuffer.priority_epsilon", "1e-10", "btr.gin"),
    Change("ImpalaNetwork.first_cosine", "1", "btr.gin"),
    *(
        Change(f"{scope}create_atari_environment.max_start_noops", earlier, preset)
        for scope, earlier in [("", "0"), ("eval/", "29")]
        for preset in ("der.gin", "translation")
    ),
    Change("Runner.finish_episodes", "True", "translation", revision=2),
    Change("Runner.max_steps_per_episode", "200", "cartpole.gin", _has_a_cap, revision=3),
    Change("create_minatar_environment.corrected_seaquest", "False", None, _plays_seaquest, 3),
    Change("create_runner.schedule", "'continuous_train'", "quick.gin", revision=3),
    Change("Runner.evaluate_every", "1", "quick.gin", revision=3),
    Change("Runner.evaluation_episodes", "None", "quick.gin", revision=3),
    Change("Runner.num_eval_envs", "None", "quick.gin", revision=3),
    Change("ReDo.keep_adam_count", "True", matters=_has_no_weight_counts, revision=3),
    Change("ReplayAgent.short_returns", "False", matters=_left_out_steps, revision=3),
    Change("RainbowAgent.vmin", "0.0", "rainbow_cartpole.gin", revision=3),
    Change("RainbowAgent.vmax", "100.0", "rainbow_cartpole.gin", revision=3),
]
# Settings that stored runs name and that no longer exist, such as "Owner.parameter".
REMOVED = {"Resets.keep_count"}

# A name starts with its module where the user had a configurable of the same name.
_RELEASED_SELECTOR = re.compile(
    r"(?<![\w.])((?:(?:agents|runner)\.)?(?:dqn|iqn|ppo|pqn|quantile|rainbow|rem|exploration|xla"
    r"|interventions|optimizers|networks|impala|replay_source|diagnostics|agent_factory|offline))"
    r"\.(\w+)"
)


def outdated(description: Tree) -> dict[str, set[str | None]]:
    """The settings that a run has at an earlier value, each with the presets that changed it."""
    found: dict[str, set[str | None]] = {}
    for name, change in _changes_since(description):
        if description["settings"][name] == change.earlier:
            found.setdefault(name, set()).add(change.preset)
    return found


def _changes_since(description: Tree) -> Iterator[tuple[str, Change]]:
    """Each change to something that the run built, in every scope that it was built in."""
    owners = sorted({name.rsplit(".", 1)[0] for name in description["settings"]})
    for change in CHANGES:
        changed, parameter = change.binding.rsplit(".", 1)
        if change.revision > description["settings_revision"]:
            for owner in owners:
                names = [owner, owner.rsplit("/", 1)[-1]]
                names += ["ReplayAgent"] * (f"{owner}.double_dqn" in description["settings"])
                if changed in names and change.matters(description):
                    yield f"{owner}.{parameter}", change


def _with_todays_names(text: str, imports: Iterable[str]) -> str:
    """Replaces the module of a release, in names such as networks.NatureNetwork, by today's."""

    def renamed(match: re.Match[str]) -> str:
        is_users = any(f".{module}".endswith(f".{match[1]}") for module in imports)
        ours = None if is_users else registry.ours(match[2])
        return ".".join(ours.split(".")[-2:]) if ours else match[0]

    return _RELEASED_SELECTOR.sub(renamed, text)


def _is_removed(setting: str) -> bool:
    return setting.rpartition("/")[2] in REMOVED


def _is_our_module(module: str) -> bool:
    """Whether a module is Levodopa's, so that a stored import of it is not needed."""
    return module.split(".")[0] in registry.OUR_PACKAGES


# run.json and config.gin

DESCRIPTION_DEFAULTS: Tree = {
    "preset": None,
    "fork": None,
    "init_steps": None,
    "replay_location": "host",
    "batch": None,
    "settings_revision": 0,
    "definitions": {},
}


def upgraded_description(description: Tree) -> Tree:
    """A run.json as today's. It must have been given `DESCRIPTION_DEFAULTS`, and been checked."""
    imports = {m: folder for m, folder in description["imports"].items() if not _is_our_module(m)}
    settings = {
        _with_todays_names(name, imports): (
            _with_todays_names(text, imports) if "@" in text else text
        )
        for name, text in description["settings"].items()
        if not _is_removed(name)
    }
    description = description | {"format_version": FORMAT, "imports": imports, "settings": settings}
    if "rom_md5" in (protocol := description["protocol"]):  # Release 0.3.0 did not record these.
        description["protocol"] = {"frame_size": 84, "full_action_space": False} | protocol
    added = {name: change.earlier for name, change in _changes_since(description)}
    return description | {"settings": added | settings}


def upgraded_statements(statements: Iterable[Statement], description: Tree) -> list[Statement]:
    """The statements of a run's config.gin, in today's names."""

    def renamed(name: Any) -> Any:
        if not isinstance(name, Reference):
            return name
        return dataclasses.replace(name, name=_with_todays_names(name.name, description["imports"]))

    upgraded: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Import) and not _is_our_module(statement.module):
            upgraded.append(statement)
        elif isinstance(statement, Binding) and not _is_removed(statement.name):
            owner = _with_todays_names(statement.owner, description["imports"])
            value = replace_names(statement.value, renamed)
            upgraded.append(dataclasses.replace(statement, owner=owner, value=value))
    return upgraded


def trained_versions(copy: Path) -> list[Path]:
    """The copies of a user's module that a run's newest weights may have been trained with.

    Up to release 0.4.3 a run went on after an edit, and kept each later version beside the first.
    """
    return sorted(copy.parent.glob(f"{copy.stem}.????????.py")) or [copy]


# State files


def upgraded_save(state: Tree, description: Callable[[], Tree]) -> Tree:
    """A save or a kept state as today's. Every state file that is read passes through here.

    `description` reads the run.json of the run that the file is in.
    """
    for phase in (
        state["training"],
        state["evaluation"],
        *state.get("other_evaluations", {}).values(),
    ):
        phase["games"] = _games(phase.get("games"))
    if state.get("format") == FORMAT:
        return state
    if isinstance(state["rows"], np.ndarray):  # Format 1, and kept states of format 2.
        state["rows"] = json.loads(state["rows"].tobytes())
    if "task" not in state:  # A run from before there were tasks is on none of its fork's.
        protocol = description()["protocol"]
        state["task"] = "" if protocol.get("tasks") else protocol["game"]
    state.setdefault("interventions", {"step": state["agent"]["training_steps"], "memories": {}})
    for phase in ("training", "evaluation"):
        state[phase].setdefault("parts", {})
    added: Tree = {"first_step": 0, "other_evaluations": {}, "dataset": None, "fork": None}
    return added | {"env_statistics": {}} | state


def agent_state(saved: Tree, agent: BaseAgent, segments: ReplayArchive | None) -> Tree:
    """An agent's part of a save as today's, for that agent to load with the replay in `segments`.

    Its "training_steps", "learner" and "replay" can be read without this.
    """
    if "trainer" not in saved:
        return saved
    trainer, layout = saved["trainer"], saved["replay_layout"]
    is_rollout = layout["replay_scheme"] == "rollout"
    upgraded = {"replay_start": 0, "exploration_start": 0} | saved
    upgraded |= {
        "replay_layout": layout | ({"replay_scheme": "uniform"} if is_rollout else {}),
        "replay": saved["replay"] and _replay(saved["replay"]),
        "done_by": trainer.get("step", 0),
        "updates": trainer["updates"],
        "annealed_from": trainer.get("annealed_from", 0),
        "metrics": _metrics(trainer),
        "training_actor": _actor(saved["training_actor"], agent, agent.executor.state.actor.key),
        "evaluation_actor": _actor(saved["evaluation_actor"], agent, agent.evaluator.actor.key),
    }
    store = (
        {name: trainer["in_flight"][name] for name in InFlight._fields}
        if trainer.get("in_flight")
        else {}
    )
    if source := trainer.get("source"):
        store = {
            "extras": source["outputs"],
            "truncated": source["ends"],
            "end_values": source["end_values"],
        }
    elif len(trainer.get("slots", ())) and segments and saved["replay"]:
        replay = saves.restored_replay(agent, upgraded, segments)
        store = _rollout(trainer["slots"], replay, agent, saved["learner"]["online"])
    del upgraded["trainer"]
    return upgraded | {"store": store}


def upgraded_collection(state: Tree, agent: BaseAgent) -> Tree:
    """The state file of `runner.collect` as today's."""
    state = state | {"games": _games(state["games"])}
    if "latest_frames" not in state["actor"]:
        return state
    actor = _actor(state["actor"], agent, agent.evaluator.actor.key)
    return state | {"actor": actor, "replay": _replay(state["replay"])}


def _games(games: Tree | None) -> Tree | None:
    """The episodes under way once had their returns in one float each."""
    if not games or "running" in games:
        return games
    running = {
        "totals": games["returns"],
        "errors": 0 * games["returns"],
        "lengths": games["lengths"],
    }
    return {"env": games["env"], "running": running}


def _replay(saved: Tree) -> Tree:
    return saved | {"buffer": {"forgotten": 0} | saves.with_all_priorities(saved["buffer"])}


def _metrics(trainer: Tree) -> Tree:
    """Format 1 added the metrics of each update one update late."""
    late = (trainer.get("in_flight") or {}).get("metrics") or {}
    totals = trainer["metric_sums"]
    return {
        "count": trainer["metric_count"] + bool(late),
        "totals": totals | {name: totals.get(name, 0) + value for name, value in late.items()},
        "errors": trainer.get("metric_errors", {}),
    }


def _actor(saved: Tree, agent: BaseAgent, own_key: Any) -> Tree:
    """Format 1 acted with NumPy's generator, and so has no key."""
    actor, frames = {"key": np.array(saved.get("key", own_key))}, saved["latest_frames"]
    if not len(frames):
        return actor
    frames = frames.astype(jax.dtypes.canonicalize_dtype(frames.dtype))
    stacks = np.zeros((len(frames), agent.stack_size or 1, *frames.shape[1:]), frames.dtype)
    if saved["stacks"].shape == stacks.shape:
        stacks[:] = saved["stacks"]
    ended = np.zeros(len(frames), bool)  # The stacks of ended episodes were saved blank.
    return actor | {"frames": frames, "stacks": stacks, "carry": {}, "ended": ended}


def _rollout(slots: np.ndarray, replay: ReplayBuffer, agent: BaseAgent, params: Tree) -> Tree:
    """Format 1's steps in `slots` [T, N] kept no outputs, and were to get those of `params`."""
    batch = replay.sample_transition_batch(slots.size, slots.ravel())
    cursors = [replay.cursor(env) for env in range(slots.shape[1])]
    # A row between two steps is padding or a last observation, so an episode ended there.
    gaps = np.diff(np.vstack([slots, cursors]), axis=0) - 1
    is_cut = gaps % (replay.replay_capacity // slots.shape[1]) != 0
    is_cut &= batch.terminal.reshape(slots.shape) == 0
    outputs = agent.inspect(params, batch.state).outputs
    values = agent.state_values(agent.inspect(params, batch.next_state).outputs)
    return {
        "extras": outputs.reshape(*slots.shape, *outputs.shape[1:]),
        "truncated": is_cut,
        "end_values": np.where(is_cut, np.reshape(values, slots.shape), 0),
    }


# Analyses, which up to release 0.4.3 had no key, and named their cache's files by iteration


class CachedCheckpoint(NamedTuple):
    iteration: int
    weights: str  # The digest of the checkpoint's weights.
    result: Tree  # Its measures, which lack coherence_q99.
    matrix: np.ndarray | None
    plasticity: Tree | None  # The "method", and its "measures".


def is_analysis_of(settings: Tree, training_id: str) -> bool:
    """Whether an analysis's settings.json is of that run. Release 0.2.0 did not record the run."""
    return bool(settings.get("training_id", training_id) == training_id)


def has_numbered_cache(settings: Tree, inputs: Tree) -> bool:
    """Whether an analysis's settings.json is an earlier release's, with these inputs."""
    return bool(settings.get("basis") == inputs)


def numbered_cache(folder: Path) -> Iterator[CachedCheckpoint]:
    """The whole entries in the cache of such an analysis."""
    for count, path in storage.numbered_files(folder, "after.{}.safetensors").items():
        try:
            entry = storage.load_tree(path)
        except DamagedFileError as error:
            console.warn(f"{error.message} It is not used.")
            continue
        weights = entry.pop("fingerprint")
        matrix, plasticity = entry.pop("matrix", None), entry.pop("plasticity", None)
        entry["measures"] |= entry.pop("traps")
        yield CachedCheckpoint(count - 1, weights, entry, matrix, plasticity)


# Runs that trained on after diverging


def first_diverged_iteration(
    rows: list[Tree], find_weights: Callable[[], Mapping[int, Path]]
) -> int | None:
    """The first iteration whose loss or weights are not finite, or None.

    Up to release 0.2.0 a run that diverged trained on, so only its metrics and weights tell.
    """
    weights: Mapping[int, Path] = {}
    with contextlib.suppress(UserError, OSError):  # Whoever needs the files reports the fault.
        weights = find_weights()
    return min([*_non_finite_losses(rows), *_non_finite_weights(weights)], default=None)


def _non_finite_losses(rows: list[Tree]) -> list[int]:
    """JSON has no NaN, so a non-finite loss is logged as null though updates were made."""
    iterations, updates = [], 0
    for row in rows:
        loss, before, updates = row.get("loss", 0), updates, row.get("updates", updates)
        if (loss is None and updates != before) or (
            isinstance(loss, float) and not math.isfinite(loss)
        ):
            iterations.append(row["iteration"])
    # A loaded agent brings its count of updates along, and may make none in the first iteration.
    return [] if iterations == [0] else iterations


def _non_finite_weights(weights: Mapping[int, Path]) -> Iterator[int]:
    """Searches from the last iteration, so a healthy run costs one file."""
    for iteration in sorted(weights, reverse=True):
        with contextlib.suppress(UserError):
            arrays = jax.tree.leaves(storage.load_tree(weights[iteration])["params"])
            if all(np.isfinite(array).all() for array in arrays):
                return
            yield iteration
