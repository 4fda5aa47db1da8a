"""The machine, and what a run will ask of it."""

import contextlib
import dataclasses
import importlib.metadata
import math
import platform
from pathlib import Path

import jax
import numpy as np
import psutil

import runner
from agents.base_agent import BaseAgent
from replay.core import frames
from replay.core.machine import usable_cores
from replay.disk.storage import Tree
from replay.errors import SettingError
from runner.envs.factory import EnvFactory
from runner.envs.vector import episode_ends
from runner.output import console

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "ale-py")
_PROBE_STEPS = 256
_PROBE_MARGIN = 1.5  # A trained agent reaches busier screens than a random one.
_ROW_BYTES = 50  # Action, reward, flags, the frame's reference and the sum tree.
_PROCESS_BYTES = 700e6  # Python, JAX and the compiled update.


def describe_machine() -> Tree:
    """What floating-point results can depend on."""
    device = jax.devices()[0]
    cores = usable_cores()
    kind = (
        f"{platform.machine()}, {cores} cores" if device.platform == "cpu" else device.device_kind
    )
    versions = {"levodopa": runner.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"device": f"{device.platform} ({kind})", "versions": versions}


def machine_changes(then: Tree, now: Tree) -> list[str]:
    before, after = ({"device": m["device"], **m["versions"]} for m in (then, now))
    return [
        f"{n} {before.get(n)} is now {value}"
        for n, value in after.items()
        if before.get(n) != value
    ]


@dataclasses.dataclass(frozen=True)
class Needs:
    """Estimates, in bytes."""

    memory: float
    disk: float


def estimate(
    agent: BaseAgent,
    envs: EnvFactory,
    *,
    offline_rows: int | None,
    num_envs: int,
    weight_files: int,
    kept_steps: int,
) -> Needs:
    """Refuses a replay that will not fit, now and not hours into the run."""
    capacity = agent.replay_size.replay_capacity
    step_bytes = _PROBE_MARGIN * _compressed_frame_bytes(envs) + _ROW_BYTES
    weights, learner = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        for tree in (agent.learner.state.params, agent.learner.state)
    )
    fixed = _PROCESS_BYTES + 3 * learner  # A save holds two more copies for a moment.
    state_bytes = 4 * math.prod(agent.state_shape)  # In float32.
    fixed += (4 * agent.replay_size.batch_size + 2 * num_envs) * state_bytes
    limit = memory_limit()
    if fixed > limit:
        raise SettingError(
            f"Without its replay the run needs about {console.size(fixed)} of memory, and there "
            f"is {console.size(limit)}. Lower ReplayBuffer.batch_size or Runner.num_envs."
        )
    if offline_rows is not None:
        memory = fixed + offline_rows * step_bytes
        if memory > limit:
            raise SettingError(
                f"{offline_rows:,} rows of offline data need about {console.size(memory)}, and "
                f"there is {console.size(limit)}. Lower OfflineData.num_buffers or .fraction."
            )
        return Needs(memory, 3 * learner + weight_files * weights)
    memory = fixed + capacity * step_bytes
    if memory > limit:
        fits = max(int((0.8 * limit - fixed) / step_bytes), 0)
        raise SettingError(
            f"ReplayBuffer.replay_capacity is {capacity:,}, which needs about "
            f"{console.size(memory)} of memory, and there is {console.size(limit)}. "
            f"Bind it to {fits:,} or less."
        )
    return Needs(
        memory, max(capacity, kept_steps) * step_bytes + 3 * learner + weight_files * weights
    )


def memory_limit() -> int:
    """The machine's memory, or less in a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    for line in Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int(Path(f"/sys/fs/cgroup/{controller}/{folder}/{name}").read_text()))
    return min(limits)


def _compressed_frame_bytes(envs: EnvFactory) -> float:
    """Measured on a little random play."""
    observations = []
    with contextlib.closing(envs.vector(1)) as env:
        env.reset()
        for action in np.random.default_rng(0).integers(envs.num_actions, size=_PROBE_STEPS):
            (observation,), _, dones, infos = env.step([action])
            observations.append(np.array(observation))
            if np.any(episode_ends(dones, infos)):
                env.reset([False])
    return frames.pack(frames.compress(np.array(observations)))["bytes"].size / _PROBE_STEPS
