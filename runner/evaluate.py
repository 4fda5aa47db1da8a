"""Scores a run's saved weights, and can film its first episode.

Example:
  python -m runner.evaluate --checkpoint_dir=runs/rainbow/Pong/seed_0 --video=pong.mp4
"""

import contextlib
import json
import statistics
import sys
from collections.abc import Sequence

from absl import flags

from agents import seeds
from agents.base_agent import BaseAgent
from replay.errors import SettingError
from runner import agent_factory, cli, console, flag_bindings, video
from runner.envs.emulators import same_game
from runner.envs.factory import EnvFactory
from runner.envs.resumable import History
from runner.evaluation import evaluation_rule
from runner.loop import Loop
from runner.run_directory import RunDirectory, explaining_write_errors
from runner.stop_rules import EpisodesWithinSteps, Rule

_DEFAULT_EPISODES = 10


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("checkpoint_dir", "The run's directory.")
    values.text("iteration", "Whose weights: latest, best, init or a number.", default="latest")
    values.count("episodes", f"How many to play. Default: {_DEFAULT_EPISODES}.")
    values.count("steps", "Instead, play the episodes that fit in so many steps.")
    values.count("num_envs", "How many environments play at once.", default=1)
    values.count("seed", "Decides the games and the random actions.", default=0, least=0)
    values.text("game", "Another game with the same observations and actions.")
    values.text("video", "An .mp4 or .gif file for the first episode.")
    values.switch("json", "Print the result as JSON.")
    return values


def _evaluate(options: flags.FlagValues) -> None:
    if not options.checkpoint_dir:
        raise SettingError("Name the run with --checkpoint_dir. See --help.")
    if options.episodes and options.steps:
        raise SettingError("Give --episodes or --steps, not both.")
    rule = evaluation_rule(
        options.steps, None if options.steps else options.episodes or _DEFAULT_EPISODES
    )
    run = RunDirectory.existing(cli.path(options.checkpoint_dir))
    weights = agent_factory.read_weights(run, options.iteration)

    with agent_factory.configured_as(run):
        agent = agent_factory.build_agent(run, options.seed)
        agent.learner.load_weights(weights["params"])
        agent_factory.require_saved(run, lambda name: name.endswith(".create_environment_fn"))
        if options.game:
            flag_bindings.bind_game(cli.unquote(options.game))
        envs = EnvFactory(flag_bindings.runner_setting("create_environment_fn"))
        if options.game and not same_game(cli.unquote(options.game), envs.name):
            raise SettingError(f"--game has no effect: this run's own function makes {envs.name}.")
        _require_same_spaces(agent, envs)
        if options.video:
            video.require_recordable(cli.path(options.video), envs)

        first = _play(agent, envs, rule, options)
        episodes = rule.episodes()
        is_partial = isinstance(rule, EpisodesWithinSteps) and not rule.leading
        if is_partial:
            console.warn(f"No episode ended in {options.steps:,} steps. This is the return so far.")
        result = {
            "game": envs.name,
            "iteration": weights["iteration"],
            "agent_steps": weights["agent_steps"],
            "seed": options.seed,
            "mean": statistics.fmean(episodes.returns),
            "median": statistics.median(episodes.returns),
            "stdev": statistics.stdev(episodes.returns) if len(episodes.returns) > 1 else 0.0,
            "min": min(episodes.returns),
            "max": max(episodes.returns),
            "partial": is_partial,
            **episodes._asdict(),
        }
        print(
            json.dumps(result)
            if options.json
            else _TEXT.format(count=len(episodes.returns), **result)
        )

        if options.video:
            path = cli.path(options.video)
            screens = envs.screens(first.seed, first.actions[: episodes.lengths[0]])
            with explaining_write_errors(path):
                video.write(path, screens, envs.steps_per_second)
            console.say(
                f"The first episode, with a return of {episodes.returns[0]:g}, is in {path}"
            )


_TEXT = (
    "{game}, iteration {iteration} ({agent_steps:,} steps), {count} episode(s): "
    "mean {mean:.2f}, median {median:g}, stdev {stdev:.2f}, min {min:g}, max {max:g}"
)


def _play(agent: BaseAgent, envs: EnvFactory, rule: Rule, options: flags.FlagValues) -> History:
    """Returns a history that begins with the first episode."""
    unit = "steps" if options.steps else "episodes"

    def status() -> tuple[float, str]:
        return rule.spent / rule.budget, f"{rule.spent:,}/{rule.budget:,} {unit}"

    with contextlib.closing(envs.vector(options.num_envs)) as env, console.progress(status) as tick:
        env.seed(seeds.derive(options.seed, seeds.Stream.EVALUATION_ENVS))
        loop = Loop(env, agent, flag_bindings.runner_setting("max_steps_per_episode"))
        loop.observations = env.reset()
        first = env.histories[0]
        for _ in loop.run(rule):
            tick()
    return first


def _require_same_spaces(agent: BaseAgent, envs: EnvFactory) -> None:
    shape = envs.observation_space.shape
    if (envs.num_actions, shape) != (agent.num_actions, agent.observation_shape):
        raise SettingError(
            f"{envs.name} has {envs.num_actions} actions and observations of shape {shape}, and "
            f"the agent was trained with {agent.num_actions} and {agent.observation_shape}."
        )


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _evaluate, arguments)


if __name__ == "__main__":
    sys.exit(main())
