"""An agent's loss and its auxiliary losses, as the one loss that the learner minimises."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from agents.learning import contract
from agents.protocols import AuxiliaryLoss, BoundNetwork, Loss, LossOutput, NetworkOutput

# Far from the small numbers that splitting the same key in a loss folds in.
_INPUT_KEY, _AUXILIARY_KEYS = 2**30 - 1, 2**30


def evaluate(
    loss: Loss,
    auxiliaries: Sequence[AuxiliaryLoss],
    network_inputs: Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]],
    online: BoundNetwork,
    target: BoundNetwork,
    batch: Any,
    key: jax.Array,
) -> LossOutput:
    """Each loss has a random key of its own."""

    def with_inputs(network: BoundNetwork) -> BoundNetwork:
        """Given states alone, IQN's network gets random quantile fractions."""

        def call(states: jax.Array, *others: jax.Array) -> NetworkOutput:
            if others:
                return network(states, *others)
            return network(*network_inputs(states, jax.random.fold_in(key, _INPUT_KEY)))

        return call

    networks = with_inputs(online), with_inputs(target)
    output = loss(*networks, batch, key)
    contract.require_loss_output(output, contract.name_of(loss), len(batch.actions))
    total, metrics = output.batch_term, dict(output.metrics)
    for index, auxiliary in enumerate(auxiliaries):
        terms = auxiliary(*networks, batch, jax.random.fold_in(key, _AUXILIARY_KEYS + index))
        contract.require_scalars(terms, contract.name_of(auxiliary), taken=metrics)
        total, metrics = total + sum(terms.values()), metrics | dict(terms)
    return LossOutput(output.per_sample, total, metrics)
