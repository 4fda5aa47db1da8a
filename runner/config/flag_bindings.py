"""Flags such as --game and --debug are gin bindings underneath."""

import copy
from typing import Any

import gin

from agents.config import gin_state
from replay.errors import SettingError
from runner.config import agent_factory
from runner.config.agent_names import agent_class
from runner.config.plan import Plan
from runner.envs import atari_lib, game_names, gym_lib, gymnax_lib, minatar_lib

_GAME_SETTINGS: dict[Any, str] = {
    gym_lib.create_gym_environment: "create_gym_environment.environment_name",
    gymnax_lib.create_gymnax_environment: "create_gymnax_environment.environment_name",
    minatar_lib.create_minatar_environment: "create_minatar_environment.game_name",
}
_DEBUG_LIMITS = {
    "Runner.num_envs": 8,
    "Runner.num_eval_envs": 8,
    "Runner.evaluation_episodes": 1,
    "ReplayBuffer.batch_size": 128,
    "ReDo.period": 100,
    "Resets.period": 100,
    "Runner.evaluate_every": 1,
    "Runner.iterations_per_task": 1,
}


def runner_setting(name: str) -> Any:
    """The value that `Runner` would get."""
    bound = gin.get_bindings("Runner", resolve_references=False)  # Or each @name() is called.
    return copy.deepcopy(bound[name]) if name in bound else getattr(Plan, name)  # This resolves.


def bind_game(game: str) -> None:
    create = runner_setting("create_environment_fn")
    if runner_setting("tasks"):
        raise SettingError("Runner.tasks names the games, so --game cannot. Leave one of them out.")
    # A user's own function may wrap an Atari game. If not, the binding is reported.
    gin.bind_parameter(_GAME_SETTINGS.get(create, "create_atari_environment.game_name"), game)
    if create is gym_lib.create_gym_environment and "-v" in game:
        gin.bind_parameter("create_gym_environment.version", None)


def bind_seed(seed: int) -> None:
    gin.bind_parameter("Runner.seed", seed)


def bound_game() -> str:
    """The game's name, for a directory."""
    create = runner_setting("create_environment_fn")
    if tasks := runner_setting("tasks"):
        return "+".join(map(str, tasks))
    if create is minatar_lib.create_minatar_environment:
        return minatar_lib.name_of(str(gin.get_bindings(create).get("game_name")))
    if create in _GAME_SETTINGS:
        bindings = gin.get_bindings(create)
        return "-".join(
            str(bindings[n]) for n in ("environment_name", "version") if bindings.get(n)
        )
    game = str(gin.get_bindings(atari_lib.create_atari_environment).get("game_name"))
    return game_names.find_game(game) or getattr(create, "__name__", "environment")


def debug_bindings() -> list[str]:
    """Bindings for a run of seconds that still learns, copies the target, evaluates and saves."""
    name = gin.get_bindings(agent_factory.create_agent).get("agent_name")
    agent = agent_class(name)
    bindings = [
        "Runner.num_iterations = 2",
        "Runner.training_steps = 200",
        "Runner.evaluation_steps = 100",
        "Runner.max_steps_per_episode = 100",
        *(
            f"{_owner(agent, setting)}.{setting} = {value}"
            for setting, value in agent.debug_settings
        ),
    ]
    for setting, most in _DEBUG_LIMITS.items():
        owner, parameter = setting.split(".")
        if (
            isinstance(value := gin.get_bindings(owner).get(parameter), int | float)
            and value > most
        ):
            bindings.append(f"{setting} = {most}")
    return bindings


def _owner(agent: type, setting: str) -> str:
    """The class to bind `setting` on: a parent, where a subclass declares no settings."""
    names = filter(None, map(gin_state.name_of, agent.__mro__))
    return next(n for n in names if setting in gin_state.defaults(gin_state.matches(n)[0]))
