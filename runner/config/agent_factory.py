"""Makes the agent that gin names."""

from typing import Any

from agents.base_agent import BaseAgent
from agents.config.settings import configurable
from replay.errors import SettingError
from runner.config.agent_names import agent_class
from runner.envs.factory import EnvFactory


@configurable(fixed=("environment", "num_envs", "seed"))
def create_agent(
    environment: Any, agent_name: Any = None, *, num_envs: int | None = None, seed: int = 0
) -> BaseAgent:
    """The configured agent, for the spaces of one environment or of a vector of them."""
    return agent_class(agent_name)(
        num_actions=int(environment.action_space.n),
        observation_shape=environment.observation_space.shape,
        observation_dtype=environment.observation_space.dtype,
        num_envs=num_envs or getattr(environment, "num_envs", 1),
        seed=seed,
    )


def require_same_spaces(agent: BaseAgent, envs: EnvFactory) -> None:
    shape = envs.observation_space.shape
    if (envs.num_actions, shape) != (agent.num_actions, agent.observation_shape):
        raise SettingError(
            f"{envs.name} has {envs.num_actions} actions and observations of shape {shape}, and "
            f"the agent has {agent.num_actions} and {agent.observation_shape}."
        )
