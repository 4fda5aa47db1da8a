"""Games that change under the agent."""

import contextlib
import json

import numpy as np
import pytest
from ale_py import ALEInterface, roms

from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import evaluate, train
from runner.envs.emulators import AtariProtocol, Emulators
from runner.run_experiment import create_runner, load_gin_configs
from tests.helpers import (
    assert_same_outcome,
    cartpole_flags,
    metrics,
    slow_except,
    stop_at,
    training_flags,
)

CYCLE = ["Runner.tasks = ['CartPole-v1', 'CartPole-v0']", "Runner.finish_episodes = False"]
CYCLE += ["Runner.keep_replay = True"]
pytestmark = pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")


@pytest.mark.parametrize(
    ("location", "clears"),
    slow_except(
        [(place, c) for place in ("host", "device") for c in (True, False)], ("host", True)
    ),
)
def test_a_cycle_resumes_exactly_before_and_after_a_switch(location, clears):
    bindings = [*CYCLE, f"Runner.replay_location = '{location}'"]
    bindings += [
        f"Runner.switch_clears_replay = {clears}",
        "Runner.evaluated_tasks = ['CartPole-v0']",
    ]
    bindings += ["Runner.interventions = [@Resets()]", "Resets.period = 101"]  # Just after one.
    assert train.main(cartpole_flags("unbroken", *bindings)) == 0
    assert train.main(cartpole_flags("stopped", *bindings, "Runner.num_iterations = 1")) == 0
    for step in (101, 170):
        with stop_at(step):
            train.main(cartpole_flags("stopped", *bindings))
    assert train.main(cartpole_flags("stopped", *bindings)) == 0
    assert_same_outcome("stopped", "unbroken")

    rows = metrics("stopped")
    assert [row["task"] for row in rows] == ["CartPole-v1", "CartPole-v0", "CartPole-v1"]
    assert [row["updates"] for row in rows] == ([15, 30, 45] if clears else [15, 40, 65])
    assert [row.get("resets_count") for row in rows] == [None, 1, 2]
    assert all(row["eval_average_return/CartPole-v0"] > 0 for row in rows)
    dataset = FixedReplayBuffer(
        "stopped/replay", None, (4,), 1, 999, 1, observation_dtype="float32", num_buffers=99
    )
    episodes = list(dataset.episodes())
    ends = np.cumsum([len(episode.actions) for episode in episodes])
    assert {100, 200, 300} <= set(ends)  # No episode spans a switch, and no step is lost.


def test_a_switch_can_clear_the_replay_and_restart_exploration():
    bindings = [flag.split("=", 1)[1] for flag in cartpole_flags("")[2:]] + CYCLE
    bindings += ["Runner.switch_clears_replay = True", "Runner.switch_restarts_exploration = True"]
    bindings += ["DQNAgent.epsilon_fn = @linearly_decaying_epsilon", "Runner.num_iterations = 2"]
    load_gin_configs("dqn_cartpole.gin", [*bindings, "DQNAgent.epsilon_decay_period = 100"])
    runner = create_runner("run")
    runner.run_experiment()
    assert runner.agent.replay.count_transitions() in (99, 100)
    assert runner.agent.executor.feed._exploration(190, 1)[0] == pytest.approx(1 - 0.99 * 50 / 100)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Runner.tasks = ['Freeway:mode=99']"], "Freeway has no mode 99. It has 0, 1, 2"),
        (["create_atari_environment.difficulty = 9"], "Pong has no difficulty 9"),
        (["Runner.tasks = ['Freeway:speed=1']"], "must be like 'Boxing'"),
        (["Runner.tasks = 'Boxing'"], "must be a list"),
        (["Runner.tasks = ['Boxin']"], "Did you mean Boxing?"),
        (["Runner.iterations_per_task = 2"], "needs Runner.tasks"),
    ],
)
def test_a_task_is_checked_against_its_game(bindings, message, capsys):
    assert train.main(training_flags("dqn.gin", "run", bindings)) == 1
    assert message in capsys.readouterr().err


def play(protocol, steps=60):
    with contextlib.closing(Emulators(protocol, 1)) as emulators:
        frames, rewards = [emulators.reset(seeds=[3])[0]], []
        for action in np.random.default_rng(0).integers(emulators.action_space.n, size=steps):
            (frame,), (reward,), (done,), _ = emulators.step([action])
            frames.append(emulators.reset([False])[0] if done else frame)
            rewards.append(reward)
    return np.array(frames, int), rewards


@pytest.mark.parametrize(
    ("game", "steps"), slow_except([("Breakout", 60), ("Qbert", 900)], ("Breakout", 60))
)
def test_the_default_mode_by_name_is_the_game_as_the_threaded_emulators_play_it(game, steps):
    console = ALEInterface()
    console.loadROM(str(roms.get_rom_path(game.lower())))
    first, *others = console.getAvailableModes()
    (usual, rewards), (named, same) = (
        play(AtariProtocol(game, mode=m), steps) for m in (None, first)
    )
    assert rewards == same
    assert np.abs(usual - named).max() <= 1  # The two round differently.
    if others:
        assert np.abs(play(AtariProtocol(game, mode=others[-1]), steps)[0] - usual).max() > 20


@pytest.mark.slow
def test_games_that_differ_share_all_actions_and_evaluation_takes_the_iterations_own(capsys):
    bindings = ["Runner.tasks = ['Pong', 'freeway:mode=3']", "import tests.parts"]
    bindings += ["DQNAgent.network = @SmallNetwork"]
    assert train.main([*training_flags("dqn.gin", "run", bindings), "--debug"]) == 0
    assert [row["task"] for row in metrics("run")] == ["Pong", "Freeway:mode=3"]
    for flags, game in (
        ([], "Freeway:mode=3"),
        (["--iteration=0"], "Pong"),
        (["--game=Qbert"], "Qbert"),
    ):
        capsys.readouterr()
        assert evaluate.main(["--checkpoint_dir=run", "--episodes=1", "--json", *flags]) == 0
        output = capsys.readouterr()
        assert json.loads(output.out)["game"] == game
        assert ("was trained on" in output.err) == (game == "Qbert")
