"""Measures of the network that are logged during training, and leave the run as it was."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from agents import Diagnostic, NetworkOutput, Transitions, seeds
from agents.base_agent import BaseAgent
from agents.config.settings import configurable
from agents.learning import contract
from agents.networks.bound import network_weights
from replay.disk.storage import Tree
from replay.errors import SettingError
from runner.analysis import measures

STATES_COLUMN = "diagnostic_states"  # In each row, as a resume may change the number.
_RUNNERS_OWN = rf"{STATES_COLUMN}|iteration|agent_steps|frames|updates|\w+_seconds|(train|eval)_\w+"


@configurable(fixed=("network", "weights", "batch"))
def feature_diagnostics(
    network: Callable[[np.ndarray], NetworkOutput], weights: Tree, batch: Transitions
) -> dict[str, float]:
    """Coherence, srank and the dormant ratios, as `runner.coherence` defines them."""
    output = network(batch.states)
    if not np.isfinite(output.features).all():
        return {}
    if len(output.features) <= output.features.shape[1]:
        warnings.warn(
            f"There are {len(output.features)} states and {output.features.shape[1]} features, so "
            "the logged coherence may be trivially 1. Raise Runner.diagnostic_states.",
            stacklevel=1,
        )
    found = measures.feature_measures(output.features)
    return {n: found[n] for n in ("coherence", "srank")} | measures.dormancy(output.activations)


def measure(
    agent: BaseAgent, diagnostics: Sequence[Diagnostic], count: int, row: Tree
) -> dict[str, float]:
    """The scalars on `count` transitions from replay, under names that `row` does not have."""
    if not diagnostics or not (agent.dataset or agent.replay).count_transitions():
        return {}
    rng = np.random.default_rng(
        seeds.derive(agent.seed, seeds.Stream.DIAGNOSTICS, row["iteration"])
    )
    return {STATES_COLUMN: count} | _measure(agent, diagnostics, agent.sample(count, rng), row)


def dry_run(agent: BaseAgent, diagnostics: Sequence[Diagnostic], count: int) -> None:
    """Calls the user's own on synthetic transitions, so that a mistake shows before training."""
    if own := [each for each in diagnostics if each is not feature_diagnostics]:
        _measure(agent, own, agent.dummy_batch(count, np.random.default_rng(0)), {})


def _measure(
    agent: BaseAgent, diagnostics: Sequence[Diagnostic], batch: Transitions, row: Tree
) -> dict[str, float]:
    found: dict[str, float] = {}
    network = functools.partial(agent.inspect, agent.learner.state.params)
    for diagnostic in diagnostics:
        values = diagnostic(network, network_weights(agent.learner.weights()), batch)
        name = contract.name_of(diagnostic)
        contract.require_scalars(values, name, taken=row.keys() | found.keys())
        require_new_names(values, name)
        found |= {key: float(value) for key, value in values.items()}
    return found


def require_new_names(names: Iterable[str], owner: str) -> None:
    for name in names:
        if re.fullmatch(_RUNNERS_OWN, name):
            raise SettingError(f"{owner} logs {name!r}, which is the name of another metric.")
