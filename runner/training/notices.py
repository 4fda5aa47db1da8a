"""Tells the user when a run has ended without learning."""

from agents import OffPolicyAgent
from agents.agent import BaseAgent
from runner.output import console


def warn_if_untrained(agent: BaseAgent) -> None:
    """Call after training."""
    if not agent.updates:
        setting = "min_replay_history" if isinstance(agent, OffPolicyAgent) else "rollout_length"
        console.warn(
            f"The run ended after {console.counted(agent.training_steps, 'step')} with no update, "
            "so its scores are those of the initial weights. Train for longer, or lower "
            f"{type(agent).__name__}.{setting}."
        )
