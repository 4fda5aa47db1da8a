"""Measures of the network that are logged during training, and leave the run as it was."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from agents import Diagnostic, NetworkOutput, Transitions, contract, seeds
from agents.base_agent import BaseAgent
from agents.settings import configurable
from replay.errors import SettingError
from replay.storage import Tree
from runner.analysis import measures

_RUNNERS_OWN = ("iteration", "agent_steps", "frames", "updates", "elapsed_seconds")


@configurable(fixed=("network", "weights", "batch"))
def feature_diagnostics(
    network: Callable[[np.ndarray], NetworkOutput], weights: Tree, batch: Transitions
) -> dict[str, float]:
    """Coherence, srank and the dormant ratios, as `runner.coherence` defines them."""
    output = network(batch.states)
    if not np.isfinite(output.features).all():
        return {}
    found = measures.feature_measures(output.features)
    return {n: found[n] for n in ("coherence", "srank")} | measures.dormancy(output.activations)


def measure(
    agent: BaseAgent, diagnostics: Sequence[Diagnostic], count: int, iteration: int, row: Tree
) -> dict[str, float]:
    """Their scalars on `count` transitions from replay, under names that `row` does not have."""
    if not diagnostics or not (agent.dataset or agent.replay).count_transitions():
        return {}
    rng = np.random.default_rng(seeds.derive(agent.seed, seeds.Stream.DIAGNOSTICS, iteration))
    batch, found = agent.sample(count, rng), dict[str, float]()
    network = functools.partial(agent.inspect, agent.learner.state.params)
    for diagnostic in diagnostics:
        values, name = (
            diagnostic(network, agent.learner.weights(), batch),
            contract.name_of(diagnostic),
        )
        contract.require_scalars(values, name)
        require_new_names(values, name, row.keys() | found.keys())
        found |= {key: float(value) for key, value in values.items()}
    return found


def require_new_names(names: Iterable[str], owner: str, taken: Collection[str] = ()) -> None:
    for name in names:
        if name in (*taken, *_RUNNERS_OWN) or name.startswith(("train_", "eval_")):
            raise SettingError(f"{owner} logs {name!r}, which is the name of another metric.")
