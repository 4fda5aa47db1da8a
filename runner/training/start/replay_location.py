"""Whether a run draws its batches on the device or on the host."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import OffPolicyAgent
from agents.agent import BaseAgent
from agents.stores.ring import ring_bytes
from replay.errors import SettingError
from runner.config.plan import Plan
from runner.output import console
from runner.training import resources
from runner.training.resources import Needs

WORKING_BYTES = 2 * 2**30  # On a card: activations, libraries' scratch space and evaluation.

Location = Literal["device", "host"]


class Placement(NamedTuple):
    location: Location
    device_bytes: int  # What the replay takes on the device.
    wording: str


def choose(
    plan: Plan, agent: BaseAgent, recorded: Location | None, room: float, *, is_jax: bool = False
) -> Placement:
    """Places the replay. `recorded` is where a stored run had it, and `room` the device's bytes.

    An environment that `is_jax` gains from a ring on a CPU too, as its chunks then span updates.
    """
    asked = plan.replay_location
    if plan.replay_dir or not isinstance(agent, OffPolicyAgent):
        wording = "fixed replay on the host" if plan.replay_dir else "rollouts on the device"
        if asked not in ("auto", "host" if plan.replay_dir else "device"):
            console.warn(f"Runner.replay_location has no effect: this run has its {wording}.")
        return Placement("host", 0, wording)

    usual: Location = "host" if jax.default_backend() == "cpu" and not is_jax else "device"
    wanted = asked if asked != "auto" else recorded or usual
    placement = Placement("host", 0, "replay on the host")
    if wanted == "device":
        capacity = agent.replay_size.replay_capacity
        needed = ring_bytes(capacity, agent.executor.programs.example_step)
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
    """The bytes that a replay on the device may take. Asking allocates nothing."""
    if jax.default_backend() == "cpu":
        return max(spare_on_host, 0)
    return max((jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0) - WORKING_BYTES, 0)


def wanted_bytes(plan: Plan, agent: BaseAgent) -> int:
    """The bytes that the replay would take on an accelerator, or 0 if it stays on the host."""
    if plan.replay_dir or plan.replay_location == "host" or not isinstance(agent, OffPolicyAgent):
        return 0
    return ring_bytes(agent.replay_size.replay_capacity, agent.executor.programs.example_step)


def limits() -> tuple[float, float]:
    """The bytes that this process has on the host, and for runs on an accelerator."""
    return resources.memory_limit(), room_for_ring(0)


def with_placement(needs: Needs, placement: Placement, agent: BaseAgent) -> Needs:
    if jax.default_backend() == "cpu":
        return dataclasses.replace(needs, memory=needs.memory + placement.device_bytes)
    learner = sum(leaf.nbytes for leaf in jax.tree.leaves(agent.learner))
    return dataclasses.replace(needs, device=placement.device_bytes + learner)


def reserve(num_bytes: float) -> bool:
    """Claims GPU memory, which JAX then keeps. Returns False if other processes hold too much."""
    if num_bytes and jax.default_backend() != "cpu":
        megabytes = int(num_bytes + WORKING_BYTES) // 2**20
        try:
            jnp.zeros((megabytes, 2**20), np.uint8).block_until_ready()
        except jax.errors.JaxRuntimeError:
            return False
    return True
