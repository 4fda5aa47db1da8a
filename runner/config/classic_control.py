"""Settings of the CartPole presets that depend on which Gymnasium environment is played."""

import gin

from agents.agent import BaseAgent
from agents.settings import Fraction, check
from runner.config import bindings
from runner.envs.gym_lib import INPUT_BOUNDS, Bounds, create_gym_environment, return_range

_DOPAMINE_CARTPOLE_STEPS = 200
_LONGEST_EPISODE = 1_000  # Of the classic tasks. It bounds the returns where gamma is near 1.
_LUNAR_LANDER_RETURNS = (-400.0, 400.0)  # Its shaping rewards have no exact bound.


def classic_control_bounds() -> Bounds | None:
    """The configured environment's (lows, highs) for `MLPNetwork.input_bounds`, or None."""
    return INPUT_BOUNDS.get(_configured_name())


def classic_control_cap() -> int | None:
    """For `Runner.max_steps_per_episode`: Dopamine's 200 on CartPole, and None on all else."""
    return _DOPAMINE_CARTPOLE_STEPS if _configured_name() == "CartPole" else None


def classic_control_vmin() -> float:
    """For `RainbowAgent.vmin`: the least discounted return of the configured environment."""
    return _support()[0]


def classic_control_vmax() -> float:
    """For `RainbowAgent.vmax`: the greatest discounted return of the configured environment."""
    return _support()[1]


def _support() -> tuple[float, float]:
    """An environment that is not known gets the support of rewards between -1 and 1."""
    name, gamma = _configured_name(), bindings.value("RainbowAgent", "gamma")
    gamma = BaseAgent.gamma if gamma is None else check("RainbowAgent.gamma", gamma, Fraction)
    horizon = round(1 / max(1 - gamma, 1 / _LONGEST_EPISODE), 6)
    if name == "LunarLander":
        return _LUNAR_LANDER_RETURNS
    return return_range(name, horizon) or (-horizon, horizon)


def _configured_name() -> str:
    """The Gymnasium id, less its version, that the run plays. "" if it plays others or several."""
    if bindings.value("Runner", "create_environment_fn") is not create_gym_environment:
        return ""
    games = bindings.value("Runner", "tasks")
    games = games or [bindings.value(create_gym_environment, "environment_name")]
    name, *others = {str(game).split("-")[0] for game in games}
    return "" if others else name


for _function in (
    classic_control_bounds,
    classic_control_cap,
    classic_control_vmin,
    classic_control_vmax,
):
    # Gin files name them as @gym_lib.classic_control_cap().
    gin.register(_function, module=create_gym_environment.__module__)
