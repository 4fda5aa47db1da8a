"""Whether a run draws its batches on the device or on the host."""

import os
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

RUNS_PER_DEVICE = "LEVODOPA_RUNS_PER_DEVICE"  # A sweep tells its runs how many share a card.
_WORKING_BYTES = 2 * 2**30  # On a card: activations, libraries' scratch space and evaluation.

Location = Literal["device", "host"]


class Placement(NamedTuple):
    location: Location
    device_bytes: int  # The ring's.
    wording: str


def choose(plan: Plan, agent: BaseAgent, recorded: Location | None, spare: float) -> Placement:
    """`recorded` is where a stored run had it, and `spare` the host's memory beyond the run's."""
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
        room = max(spare if is_cpu else _room_on_accelerator(needed), 0)
        sizes = f"needs {console.size(needed)} on the device, which has {console.size(room)} for it"
        if needed <= room:
            placement = Placement(
                "device", needed, f"replay on the device ({console.size(needed)})"
            )
        elif asked == "device" and not recorded:
            fits = int(0.9 * capacity * room / needed)
            raise SettingError(
                f"A replay of {capacity:,} steps {sizes}. Bind Runner.replay_location = 'host', "
                f"or ReplayBuffer.replay_capacity to {fits:,} or less."
            )
        else:
            console.warn(f"The replay {sizes}, so it stays on the host.")
    if recorded not in (None, placement.location):
        console.warn(
            f"The run's replay was on the {recorded}, and is now on the {placement.location}. "
            "It draws other batches than an unbroken run."
        )
    return placement


def _room_on_accelerator(needed: int) -> float:
    """This run's share of the card, or 0 if other processes turn out to hold what it needs."""
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    room = limit / int(os.environ.get(RUNS_PER_DEVICE, 1)) - _WORKING_BYTES
    if needed <= room:
        try:  # JAX keeps what it has allocated, so this also reserves the ring's memory.
            jnp.zeros(((needed + _WORKING_BYTES) // 2**20, 2**20), np.uint8).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return 0
    return room
