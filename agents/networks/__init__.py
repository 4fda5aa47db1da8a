"""The networks, and the layers that they are made of. `agents` exports them all."""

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
