"""The agents, and the protocols that a user implements."""

from agents.algorithms.dqn import DQNAgent
from agents.algorithms.iqn import ImplicitQuantileAgent, MunchausenIQNAgent
from agents.algorithms.ppo import PPOAgent
from agents.algorithms.pqn import PQNAgent
from agents.algorithms.quantile import QuantileAgent
from agents.algorithms.rainbow import RainbowAgent
from agents.algorithms.rem import REMAgent
from agents.learning.interventions import ReDo, Resets
from agents.networks.impala import ImpalaNetwork
from agents.networks.nature import MotionNetwork, NatureNetwork, RainbowNetwork
from agents.networks.vector import FourierNetwork, MLPNetwork
from agents.protocols import (
    Agent,
    AuxiliaryLoss,
    BoundNetwork,
    Diagnostic,
    EpsilonSchedule,
    Intervention,
    LearnerState,
    Loss,
    LossOutput,
    NetworkOutput,
    Occasion,
    RolloutBatch,
    Transitions,
)
from agents.replay_agent import ReplayAgent

__all__ = [
    "Agent",
    "AuxiliaryLoss",
    "BoundNetwork",
    "DQNAgent",
    "Diagnostic",
    "EpsilonSchedule",
    "FourierNetwork",
    "ImpalaNetwork",
    "ImplicitQuantileAgent",
    "Intervention",
    "LearnerState",
    "Loss",
    "LossOutput",
    "MLPNetwork",
    "MotionNetwork",
    "MunchausenIQNAgent",
    "NatureNetwork",
    "NetworkOutput",
    "Occasion",
    "PPOAgent",
    "PQNAgent",
    "QuantileAgent",
    "REMAgent",
    "RainbowAgent",
    "RainbowNetwork",
    "ReDo",
    "ReplayAgent",
    "Resets",
    "RolloutBatch",
    "Transitions",
]
