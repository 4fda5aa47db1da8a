"""How an intervention finds which layers of a network feed which."""

from collections.abc import Sequence

from flax import linen as nn

from agents.networks.base import Network, is_head

NAMING = (
    "Give each hidden layer the name that it has in `activations`, list them in order, "
    'and name the output layer "head".'
)


def next_layers(
    network: nn.Module, layer: str, hidden: list[str], names: list[str]
) -> Sequence[str]:
    """The layers that take `layer` as their input."""
    if isinstance(network, Network) and (special := network.next_layers(layer)):
        return special
    return hidden[hidden.index(layer) + 1 :][:1] or [name for name in names if is_head(name)]
