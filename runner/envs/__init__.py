"""Atari, Gymnasium, and stepping several environments at once."""

from runner.envs.atari_lib import stacked_atari_environment
from runner.envs.vector import SerialVectorEnv

__all__ = ["SerialVectorEnv", "stacked_atari_environment"]
