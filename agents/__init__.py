"""The agents, and the protocols that a user implements."""

from agents.dqn import DQNAgent
from agents.impala import ImpalaNetwork
from agents.iqn import ImplicitQuantileAgent, MunchausenIQNAgent
from agents.networks import MLPNetwork, MotionNetwork, NatureNetwork, RainbowNetwork
from agents.ppo import PPOAgent
from agents.pqn import PQNAgent
from agents.protocols import Agent, NetworkOutput
from agents.quantile import QuantileAgent
from agents.rainbow import RainbowAgent

__all__ = [
    "Agent",
    "DQNAgent",
    "ImpalaNetwork",
    "ImplicitQuantileAgent",
    "MLPNetwork",
    "MotionNetwork",
    "MunchausenIQNAgent",
    "NatureNetwork",
    "NetworkOutput",
    "PPOAgent",
    "PQNAgent",
    "QuantileAgent",
    "RainbowAgent",
    "RainbowNetwork",
]
