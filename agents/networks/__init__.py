"""The networks, and the layers that they are made of."""

from agents.networks.base import Network
from agents.networks.nature import MotionNetwork, NatureNetwork, RainbowNetwork
from agents.networks.vector import FourierNetwork, MLPNetwork

__all__ = [
    "FourierNetwork",
    "MLPNetwork",
    "MotionNetwork",
    "NatureNetwork",
    "Network",
    "RainbowNetwork",
]
