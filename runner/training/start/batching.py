"""Whether the seeds of a pack train as one batch, and in which lanes."""

from collections.abc import Mapping, Sequence

import jax

from agents.agent import BaseAgent
from replay.errors import UserError
from runner.config.plan import Plan
from runner.runs.run_directory import RunDirectory


def obstacle(plan: Plan, agent: BaseAgent, *, is_jax: bool, is_on_device: bool) -> str | None:
    """Why the seeds of such a run cannot be one batch, or None if they can."""
    obstacles = {
        "the environment is not in JAX": not is_jax,
        "the replay is on the host": not is_on_device,
        "the host takes each step": not (plan.chunk_steps and agent.plays_chunks),
        "an agent of your own class is traced for each seed": not agent.shares_programs,
    }
    return next((name for name, holds in obstacles.items() if holds), None)


def is_wanted(plan: Plan) -> bool:
    """`vmap` over weights makes grouped convolutions, which are slow on a CPU."""
    return jax.default_backend() != "cpu" if plan.batch_seeds is None else plan.batch_seeds


def stored_batch(run: RunDirectory) -> tuple[int, ...] | None:
    """The seeds of a run's last batch, () if it was trained alone, or None if it has not begun."""
    try:
        return tuple(run.description()["batch"] or ())
    except UserError:  # If it is damaged, its runner reports that.
        return None


def lanes(seeds: Sequence[int], runs: Sequence[RunDirectory], *, is_bound: bool) -> list[int]:
    """The seed in each lane of the batch for these seeds, whose `runs` may have begun.

    Seeds that were last in one batch keep its lanes, even if some of its seeds are left out, since
    rounding can depend on a batch's width. Seeds that were trained alone go on alone, unless
    `Runner.batch_seeds` `is_bound`.
    """
    stored = {batch for batch in map(stored_batch, runs) if batch is not None}
    if stored == {()} and not is_bound:
        return []
    if len(stored) == 1 and set(seeds) <= set(earlier := stored.pop()):
        return list(earlier)
    return sorted(seeds)


def change(description: Mapping[str, list[int] | None], batch: list[int] | None) -> str | None:
    """Says how a stored run's batch differs from `batch`, if it does."""
    then, now = (
        f"in a batch of seeds {', '.join(map(str, seeds))}" if seeds else "alone"
        for seeds in (description["batch"], batch)
    )
    return None if then == now else f"it was trained {then}, and goes on {now}"
