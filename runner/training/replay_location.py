"""Whether a run draws its batches on the device or on the host."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import ReplayAgent
from agents.base_agent import BaseAgent
from agents.sources.device_ring import ring_bytes
from replay.errors import SettingError
from runner.config.plan import Plan
from runner.output import console

_WORKING_BYTES = 2 * 2**30  # On a card: activations, libraries' scratch space and evaluation.

Location = Literal["device", "host"]


class Placement(NamedTuple):
    location: Location
    device_bytes: int  # The ring's.
    wording: str


def choose(plan: Plan, agent: BaseAgent, recorded: Location | None, room: float) -> Placement:
    """`recorded` is where a stored run had it, and `room` the bytes that a ring may take."""
    asked = plan.replay_location
    if plan.replay_dir or not isinstance(agent, ReplayAgent):
        wording = "fixed replay on the host" if plan.replay_dir else "rollouts on the device"
        if asked != "auto" and not wording.endswith(asked):
            console.warn(f"Runner.replay_location has no effect: this run has its {wording}.")
        return Placement("host", 0, wording)

    is_cpu = jax.default_backend() == "cpu"
    wanted = asked if asked != "auto" else recorded or ("host" if is_cpu else "device")
    placement = Placement("host", 0, "replay on the host")
    if wanted == "device":
        capacity = agent.replay_size.replay_capacity
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(agent.observation_dtype))
        needed = ring_bytes(capacity, agent.frame_shape, dtype)
        sizes = f"needs {console.size(needed)} on the device, which has {console.size(room)} for it"
        if needed <= room:
            placement = Placement(
                "device", needed, f"replay on the device ({console.size(needed)})"
            )
        elif asked == "device" and not recorded:
            fits = int(0.9 * capacity * room / needed)
            fix = f"ReplayBuffer.replay_capacity to {fits:,} or less" if fits else "free the device"
            raise SettingError(
                f"A replay of {capacity:,} steps {sizes}. Bind Runner.replay_location = 'host', "
                f"or {fix}."
            )
        else:
            console.warn(f"The replay {sizes}, so it stays on the host.")
    if recorded not in (None, placement.location):
        console.warn(
            f"The run's replay was on the {recorded}, and is now on the {placement.location}. "
            "It draws other batches than an unbroken run."
        )
    return placement


def room_for_ring(spare_on_host: float) -> float:
    """On a card, this process's share of it. Nothing is allocated, as a sweep asks too."""
    if jax.default_backend() == "cpu":
        return max(spare_on_host, 0)
    return max((jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0) - _WORKING_BYTES, 0)


def reserve(placement: Placement) -> bool:
    """False if other processes hold what the ring needs. JAX keeps what it has once allocated."""
    if placement.device_bytes and jax.default_backend() != "cpu":
        megabytes = (placement.device_bytes + _WORKING_BYTES) // 2**20
        try:
            jnp.zeros((megabytes, 2**20), np.uint8).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return False
    return True
