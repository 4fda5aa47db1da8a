"""Settings that change a run's numbers unasked. Each is named once, when it first does."""

import gin

from agents import RainbowAgent, ReplayAgent
from agents.base_agent import BaseAgent
from runner.config.plan import Plan
from runner.envs.factory import EnvFactory
from runner.output import console
from runner.training.loop import Loop


class Notices:
    """Clipped rewards and a cap on episodes are part of the Atari protocol, and of no other."""

    def __init__(self, envs: EnvFactory, agent: BaseAgent, cap: int) -> None:
        self._name, self._agent, self._cap = envs.name, agent, cap
        # On CartPole the presets' cap is the task, as Dopamine has it.
        self._watches_cap = not (envs.is_atari or envs.name.startswith("CartPole"))
        self._watches_rewards = not envs.is_atari
        # The sign of the returns that a distribution's support cannot hold, or 0.
        low, high = agent.support[[0, -1]] if isinstance(agent, RainbowAgent) else (-1, 1)
        self._unsupported_sign = int(high <= 0) - int(low >= 0)

    def watch(self, loop: Loop) -> None:
        agent = self._agent
        if self._watches_cap and loop.has_capped:
            self._watches_cap = False
            console.warn(
                f"An episode of {self._name} was cut after {self._cap:,} steps, and its return "
                "with it. Bind a larger Runner.max_steps_per_episode to let it finish."
            )
        sign_seen = self._unsupported_sign and (self._unsupported_sign * loop.returns > 0).any()
        if sign_seen and not agent.eval_mode:
            sign, end = ("negative", "vmin") if self._unsupported_sign < 0 else ("positive", "vmax")
            self._unsupported_sign = 0
            console.warn(
                f"{self._name} gives {sign} returns, which the agent's support cannot hold. "
                f"Bind a {sign} {type(agent).__name__}.{end}."
            )
        if self._watches_rewards and loop.largest_reward > 1 and not agent.eval_mode:
            self._watches_rewards = False
            if agent.clip_rewards:
                console.warn(
                    f"{self._name} gave a reward of size {loop.largest_reward:g}, and the agent "
                    f"learns from rewards clipped to ±1. Bind {type(agent).__name__}.clip_rewards "
                    "= False to learn from them as they are."
                )


def warn_if_annealed(plan: Plan, agent: BaseAgent, iterations_done: int) -> None:
    """Call before training. The learning rate may reach 0 before the run's end."""
    bound = gin.get_bindings("create_optimizer")
    if not (end := bound.get("anneal_end")) or bound.get("rate_after_annealing"):
        return
    schedule = agent.update_schedule(offline=plan.replay_dir is not None)
    start = agent.training_steps
    stop = start + (plan.num_iterations - iterations_done) * plan.training_steps
    total = agent.updates + schedule.updates_by(stop) - schedule.updates_by(start)
    if total > 1.01 * end:
        console.warn(
            f"The learning rate is 0 from update {end:,.0f}, which is create_optimizer.anneal_end, "
            f"and this run goes on to about update {total:,}. To go on learning, bind "
            "create_optimizer.rate_after_annealing, which a stored run accepts too."
        )


def warn_if_untrained(agent: BaseAgent) -> None:
    """Call after training."""
    if not agent.updates:
        setting = "min_replay_history" if isinstance(agent, ReplayAgent) else "rollout_length"
        console.warn(
            f"The run ended after {console.counted(agent.training_steps, 'step')} with no update, "
            "so its scores are those of the initial weights. Train for longer, or lower "
            f"{type(agent).__name__}.{setting}."
        )
