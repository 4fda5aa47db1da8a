"""Plays a saved agent, ours or Dopamine's, and writes its steps as a dataset. It resumes.

Example:
  python -m runner.collect --checkpoint_dir=runs/dqn/Pong/seed_0 --steps=100000 --epsilon=0.1 \\
    --out=data/pong
"""

import contextlib
import hashlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from absl import flags

from agents import EpsilonGreedyAgent
from agents.agent import BaseAgent
from agents.settings import Fraction, check
from replay.errors import MissingFileError, SettingError
from runner import cli
from runner.analysis import saved_run
from runner.collection import Collection
from runner.config import agent_spaces, flag_bindings
from runner.envs import atari_lib, game_names, gym_lib, tasks
from runner.envs.factory import EnvFactory
from runner.loading import configuration, saved_agent
from runner.output import console
from runner.runs import dataset
from runner.runs.run_directory import RunDirectory

_Player = tuple[BaseAgent, EnvFactory, int]  # The number is the iteration of the weights.


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("checkpoint_dir", "The run's directory.")
    values.text("iteration", "Whose weights: latest, best, init or a number.", default="latest")
    values.count("steps", "How many to collect, over all environments. It can be raised later.")
    values.text("epsilon", "The chance of a random action. Default: the agent's in evaluation.")
    values.text("out", "The dataset's directory, which --replay_dir then takes.")
    values.count("num_envs", "How many environments play at once.", default=1)
    values.count("seed", "Decides the games and the random actions.", default=0, least=0)
    values.text("game", "Another game or task. Dopamine's runs do not say theirs.")
    values.text("agent_name", "For a run of Dopamine's whose weights do not tell.")
    values.gin()
    values.code()
    return values


def _collect(options: flags.FlagValues) -> None:
    if missing := [name for name in ("checkpoint_dir", "steps", "out") if not options[name].value]:
        raise SettingError(f"Give --{' and --'.join(missing)}. See --help.")
    path, out = cli.path(options.checkpoint_dir), cli.path(options.out)
    is_ours = RunDirectory.around(path).run_json.exists()
    open_player = _levodopa_player if is_ours else _dopamine_player
    with open_player(path, options) as (agent, envs, iteration):
        agent_spaces.require_same(agent, envs)
        if options.epsilon is not None:
            if not isinstance(agent, EpsilonGreedyAgent):
                raise SettingError(f"{type(agent).__name__} has no epsilon. Leave --epsilon out.")
            agent.epsilon_eval = check("--epsilon", _number(options.epsilon), Fraction)
        weights = jax.tree.leaves(agent.playing_weights())
        origin = {
            "run": dataset.run_name(RunDirectory.around(path)) if is_ours else type(agent).__name__,
            "iteration": iteration,
            "weights": hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest(),
            "epsilon": agent.exploration(0, training=False),
            "seed": options.seed,
        }
        cap = envs.episode_cap(flag_bindings.runner_setting("max_steps_per_episode"))
        played = Collection(out, agent, envs, options.num_envs, cap, origin).collect(options.steps)
    episodes, mean = console.counted(played.num_episodes, "whole episode"), played.average_return()
    score = "" if mean is None else f", with a mean return of {mean:.2f}"
    console.say(f"{out} has {played.steps:,} steps of {envs.task}, and {episodes}{score}.")


def _number(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(text)
    return text


@contextlib.contextmanager
def _levodopa_player(path: Path, options: flags.FlagValues) -> Iterator[_Player]:
    run = RunDirectory.existing(path)
    weights = saved_agent.read_weights(run, options.iteration)
    with saved_agent.configured_as(run, *cli.gin_inputs(options), trust_code=options.trust_code):
        agent = saved_agent.build_agent(run, options.seed)
        agent.load_weights(weights["params"], weights.get("acting"))
        iteration, game = weights["iteration"], cli.unquote(options.game or "")
        yield agent, saved_agent.environments(run, iteration, game).frozen_for(weights), iteration


@contextlib.contextmanager
def _dopamine_player(path: Path, options: flags.FlagValues) -> Iterator[_Player]:
    found, *others = saved_run.find_runs(path)
    if others or RunDirectory.around(found).run_json.exists():
        raise SettingError(f"{path} is not one run. Name one inside it, such as {found}.")
    if not options.game:
        raise SettingError("Dopamine's checkpoints do not say their game. Name it with --game.")
    (task,) = tasks.parse([cli.unquote(options.game)])
    opened = saved_run.open_run(
        found, saved_run.RunFlags(options.agent_name, task.game, seed=options.seed)
    )
    files = {str(number): file for number, file in opened.checkpoints.items() if file}
    name = max(files, key=int) if options.iteration == "latest" else options.iteration
    if name not in files:
        raise MissingFileError(f"{path} has no ckpt.{name}. It has {', '.join(files)}.")
    opened.agent.load_weights(opened.read_weights(files[name]))
    is_atari = game_names.find_game(task.game)
    create = atari_lib.create_atari_environment if is_atari else gym_lib.create_gym_environment
    with configuration.loaded(*cli.gin_inputs(options)):  # The bindings can set the protocol.
        yield opened.agent, EnvFactory(create, task), int(name)


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _collect, arguments)


if __name__ == "__main__":
    sys.exit(main())
