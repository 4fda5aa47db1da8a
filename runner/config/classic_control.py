"""Settings of the CartPole presets that depend on which Gymnasium environment is played."""

import gin

from runner.config import bindings
from runner.envs.gym_lib import INPUT_BOUNDS, Bounds, create_gym_environment

_DOPAMINE_CARTPOLE_STEPS = 200


def classic_control_bounds() -> Bounds | None:
    """The configured environment's (lows, highs) for `MLPNetwork.input_bounds`, or None."""
    return INPUT_BOUNDS.get(_configured_name())


def classic_control_cap() -> int | None:
    """For `Runner.max_steps_per_episode`: Dopamine's 200 on CartPole, and None on all else."""
    return _DOPAMINE_CARTPOLE_STEPS if _configured_name() == "CartPole" else None


def _configured_name() -> str:
    """The Gymnasium id, less its version, that the run plays. "" if it plays others or several."""
    if bindings.value("Runner", "create_environment_fn") is not create_gym_environment:
        return ""
    games = bindings.value("Runner", "tasks")
    games = games or [bindings.value(create_gym_environment, "environment_name")]
    name, *others = {str(game).split("-")[0] for game in games}
    return "" if others else name


for _function in (classic_control_bounds, classic_control_cap):
    # Gin files name them as @gym_lib.classic_control_cap().
    gin.register(_function, module=create_gym_environment.__module__)
