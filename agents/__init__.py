"""The agents, and the protocols that a network or a loss implements."""

from agents.dqn import DQNAgent
from agents.protocols import Agent, Loss, LossOutput, NetworkOutput, Transitions
from agents.rainbow import RainbowAgent

__all__ = [
    "Agent",
    "DQNAgent",
    "Loss",
    "LossOutput",
    "NetworkOutput",
    "RainbowAgent",
    "Transitions",
]
