"""Compiles the chunk of each family of presets for an A100, with no GPU, and counts what it asks.

python -m benchmarks.gpu_budget --target=a100.txtpb [preset[:seeds] ...]

It needs JAX's CUDA plugin and ptxas, and XLA's description of the card. It gives no times.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gin
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

from agents import OffPolicyAgent
from agents.backend.seed_batch import Lane, SeedBatch
from agents.core.chunks import ChunkSpec, Limits, Player
from agents.core.episodes import RunningEpisodes
from benchmarks.common import Row, show
from runner.config.plan import Plan
from runner.envs import compiled_atari
from runner.envs.factory import EnvFactory
from runner.output import console
from runner.run_experiment import create_agent, load_gin_configs

CASES = (
    *("pqn_minatar", "pqn_minatar:16", "dqn_minatar", "dqn_minatar:16", "rainbow_minatar"),
    *("dqn", "rainbow", "iqn", "ppo"),
)
_EMULATOR_WAITS = 2  # ale-py's handler waits for the actions, and then for its copies.


class Budget(NamedTuple):
    """Means over the vector steps of a long chunk, once learning has started."""

    waits: float  # For the host.
    launches: float  # Of kernels, copies and library calls.
    state_bytes: int
    scratch_bytes: int

    def text(self) -> str:
        memory = (
            f"{console.size(self.state_bytes)} and {console.size(self.scratch_bytes)} of scratch"
        )
        return f"{self.waits:.3f} waits and {self.launches:,.0f} launches a vector step; {memory}"


def _chunk(preset: str, seeds: int) -> tuple[Any, Player, Any]:
    """The program of a preset's chunks, its `Player`, and the shapes of its other arguments."""
    load_gin_configs(f"{preset}.gin")
    plan = Plan(**gin.get_bindings("Runner"))
    envs = EnvFactory(plan.create_environment_fn)
    agent, env = create_agent(envs, num_envs=plan.num_envs), envs.vector(plan.num_envs)
    if envs.is_jax or isinstance(agent, OffPolicyAgent):
        agent.replay_location = "device"
    executor, frames = agent.executor, agent.spaces.frames(env.reset())
    if seeds > 1:
        executor.lane = Lane(SeedBatch(list(range(seeds)), [0]), 0)
    compiled = env.compiled(cap := envs.episode_cap(plan.max_steps_per_episode))
    assert compiled
    running = RunningEpisodes.new(plan.num_envs)
    spec, players = ChunkSpec(*compiled, running, Limits(1, 1, 1, cap)), []

    def arguments() -> Any:
        player, arguments = executor.prepare_chunk(frames, spec)
        players.append(player)
        return jax.tree.map(lambda x: jnp.stack([x] * seeds), arguments) if seeds > 1 else arguments

    shapes = jax.eval_shape(arguments)  # So the ring is never allocated.
    return executor.programs.play_seeds if seeds > 1 else executor.programs.play, *players, shapes


def measure(preset: str, seeds: int, target: Path) -> Budget:
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target.read_text(), topology="1x1x1"
    )
    card = jax.sharding.SingleDeviceSharding(topology.devices[0])
    with mock.patch("jax.default_backend", lambda: "gpu"), tempfile.TemporaryDirectory() as folder:
        program, player, shapes = _chunk(preset, seeds)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), shapes
        )
        options = {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
        memory = program.lower(player, *shapes).compile(options).memory_analysis()
        thunks = _thunks(Path(folder))
        period = -(-player.learning.schedule.period // player.num_envs) if player.learning else 1
        steps = player.block_steps or period
    # The chunk's loop is the first. Its last test and the fetch add two waits to each chunk.
    loop = next(thunk for thunk in thunks if thunk.kind == "While" and thunk.trips is None)
    waits, launches = (_cost([*loop.test, *loop.body], steps) + np.array([1, 0])) / steps
    return Budget(waits, launches, memory.argument_size_in_bytes, memory.temp_size_in_bytes)


class _Thunk(NamedTuple):
    """One entry of the sequence that XLA's runtime executes."""

    kind: str
    trips: int | None  # Of a loop whose length is known.
    is_emulator: bool
    test: list["_Thunk"]  # A loop's condition.
    body: list["_Thunk"]  # What a loop, a branch or a CUDA graph holds.

    @property
    def steps_emulators(self) -> bool:
        return self.is_emulator or any(thunk.steps_emulators for thunk in self.body)


def _thunks(dump: Path) -> list[_Thunk]:
    """Reads the dump of one compiled program."""

    def text(ending: str) -> str:
        return next(dump.glob(f"*{ending}.txt")).read_text()

    named = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', text("thunk_metadata"))
    names = {int(number): name for name, number in named}
    instructions = dict(re.findall(r"%(\S+) = (.*)", text("gpu_after_optimizations")))
    top: list[_Thunk] = []
    levels: list[tuple[int, _Thunk, list[_Thunk]]] = []  # Each with the list that is being read.
    for line in text("thunk_sequence_after_thunk_passes").splitlines():
        if found := re.match(r"( *)(\d+): k(\w+)", line):
            instruction = instructions.get(names.get(int(found[2]), ""), "")
            trips = re.search(r'"known_trip_count":{"n":"(\d+)"', instruction)
            is_emulator = compiled_atari.TARGET in instruction
            thunk = _Thunk(found[3], int(trips[1]) if trips else None, is_emulator, [], [])
            levels = [level for level in levels if level[0] < len(found[1])]
            (levels[-1][2] if levels else top).append(thunk)
            levels.append((len(found[1]), thunk, thunk.test if found[3] == "While" else thunk.body))
        elif line.strip() == "body:":
            *levels, (indent, loop, _) = [each for each in levels if each[0] < line.index("b")]
            levels.append((indent, loop, loop.body))
    return top


def _cost(thunks: list[_Thunk], period: int) -> np.ndarray:
    """The waits and launches of one pass. Every branch counts as taken.

    A loop of unknown length counts as `period` turns if it steps the emulators, and else as one.
    """
    total = np.zeros(2)
    for thunk in thunks:
        inside = _cost(thunk.body, period)
        if thunk.kind == "While" and thunk.trips is not None:
            total += thunk.trips * inside
        elif thunk.kind == "While":
            trips = period if thunk.steps_emulators else 1
            total += trips * inside + (trips + 1) * (_cost(thunk.test, period) + np.array([1, 0]))
        elif thunk.body:
            total += inside + np.array([thunk.kind == "Conditional", 0])
        else:
            total += (_EMULATOR_WAITS * thunk.is_emulator, 1)
    return total


def rows(target: Path, cases: Sequence[str] = CASES) -> Iterator[Row]:
    for case in cases:
        preset, _, seeds = case.partition(":")
        budget = measure(preset, int(seeds or 1), target)
        yield f"`{preset}.gin`{f', {seeds} seeds in a batch' * bool(seeds)}", budget.text()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--target", type=Path, required=True, help="XLA's GpuTargetConfig, as text")
    flags = parser.parse_args()
    show(rows(flags.target, flags.cases))
