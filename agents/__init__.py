"""The agents, and the protocols that a user implements."""

from agents.dqn import DQNAgent
from agents.impala import ImpalaNetwork
from agents.interventions import ReDo, Resets
from agents.iqn import ImplicitQuantileAgent, MunchausenIQNAgent
from agents.networks import FourierNetwork, MLPNetwork, MotionNetwork, NatureNetwork, RainbowNetwork
from agents.ppo import PPOAgent
from agents.pqn import PQNAgent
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
from agents.quantile import QuantileAgent
from agents.rainbow import RainbowAgent
from agents.rem import REMAgent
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
