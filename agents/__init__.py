"""The agents, and the protocols that a user implements."""

from agents.dqn import DQNAgent
from agents.protocols import Agent, NetworkOutput
from agents.rainbow import RainbowAgent

__all__ = ["Agent", "DQNAgent", "NetworkOutput", "RainbowAgent"]
