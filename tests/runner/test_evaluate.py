import json
import shutil
from pathlib import Path

import gin
import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from replay.errors import UserError
from runner import evaluate, train
from runner.envs.atari_lib import create_atari_environment
from runner.envs.factory import EnvFactory
from runner.output import video
from runner.run_experiment import Runner, load_agent, load_gin_configs
from tests.helpers import ROOT, flip_a_bit, refuse, snapshot, train_cartpole, training_flags


@pytest.fixture(scope="module")
def weights_only(tmp_path_factory):
    run = train_cartpole(tmp_path_factory.mktemp("evaluate") / "run", agent="rainbow")
    shutil.rmtree(run / "replay")
    for path in run.glob("checkpoints/state.*"):
        path.unlink()
    return run


def scores(run, capsys, *flags):
    assert evaluate.main([f"--checkpoint_dir={run}", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_needs_no_replay_changes_nothing_and_repeats_for_a_seed(weights_only, capsys):
    before = snapshot(weights_only)
    result = scores(weights_only, capsys, "--episodes=5", "--num_envs=3")
    assert (result["iteration"], len(result["returns"])) == (2, 5)
    assert result["mean"] == pytest.approx(np.mean(result["returns"]))
    assert scores(weights_only, capsys, "--episodes=5", "--num_envs=3") == result
    assert (
        scores(weights_only, capsys, "--episodes=5", "--num_envs=3", "--seed=1")["returns"]
        != result["returns"]
    )
    assert sum(scores(weights_only, capsys, "--steps=300", "--iteration=best")["lengths"]) <= 300
    assert snapshot(weights_only) == before


def test_load_agent_takes_the_chosen_weights_and_leaves_gin_alone(weights_only):
    gin.bind_parameter("RainbowAgent.gamma", 0.25)
    agent = load_agent(weights_only, 1)
    saved = safetensors.numpy.load_file(weights_only / "checkpoints/weights.1.safetensors")
    np.testing.assert_array_equal(agent.weights()["head"]["kernel"], saved["params/head/kernel"])
    assert (agent.eval_mode, agent.gamma, agent.vmax) == (True, 0.99, 100)
    assert gin.get_bindings("RainbowAgent") == {"gamma": 0.25}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--iteration=7"], "no weights for iteration 7. It has init, best, 0, 1, 2."),
        (["--iteration=0"], "weights.0.safetensors is damaged"),
        (["--episodes=1", "--steps=1"], "not both"),
        (["--game=Acrobot-v1"], "Acrobot-v1 has 3 actions"),
        (["--video=play.avi"], ".mp4 or .gif"),
        (["--checkpoint_dir=."], "Runs inside it: run"),
        (["--checkpoint_dir=absent"], "no directory absent"),
    ],
)
def test_mistakes(weights_only, flags, message, capsys):
    shutil.copytree(weights_only, "run")
    flip_a_bit(Path("run/checkpoints/weights.0.safetensors"))
    assert evaluate.main(["--checkpoint_dir=run", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_gif_of_cartpole(weights_only, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    result = scores(weights_only, capsys, "--episodes=2", "--video=videos/my play.gif")
    with Image.open("videos/my play.gif") as gif:
        assert 1 < gif.n_frames <= result["lengths"][0] + 1


def test_an_mp4_of_atari_before_any_iteration_has_finished(capsys):
    bindings = [
        "import tests.parts",
        "DQNAgent.network = @SmallNetwork",
        "Runner.num_iterations = 0",
    ]
    assert (
        train.main(
            training_flags("dqn.gin", "run", [*bindings, "Runner.max_steps_per_episode = 60"])
        )
        == 0
    )
    assert scores("run", capsys, "--episodes=2", "--num_envs=2", "--video=-play.mp4")[
        "lengths"
    ] == [60, 60]
    assert imageio_ffmpeg.count_frames_and_secs(Path("-play.mp4").resolve())[0] == 61


def test_the_film_shows_the_game_that_was_played():
    factory = EnvFactory(lambda: create_atari_environment("Breakout", max_start_noops=9))
    env, actions = factory.vector(1), np.random.default_rng(0).integers(4, size=120)
    env.reset()
    played = [env.step([action])[0][0][..., 0] for action in actions][-1]
    *_, screen = factory.screens(env.logs[0].seed, actions)
    assert screen.shape == (210, 160, 3)
    # The paddle is the only thing inside the walls on these rows.
    paddle = np.flatnonzero(screen[190, 10:150, 0]).mean() + 10
    assert (np.flatnonzero(played[76, 6:78]).mean() + 6) * 160 / 84 == pytest.approx(paddle, abs=2)


def test_a_loaded_agent_acts_under_its_runs_bindings():
    bindings = ["import tests.parts", "DQNAgent.network = @ScaledNetwork", "scaled.scale = -1.0"]
    run = train_cartpole("run", *bindings, "Runner.num_iterations = 1")
    gin.clear_config()
    agent, states = load_agent(run), np.random.default_rng(0).normal(size=(12, 4))
    (layer,) = agent.weights().values()
    assert (
        agent.batch_act(states).tolist()
        == (states @ layer["kernel"] + layer["bias"]).argmin(1).tolist()
    )


def test_an_environment_that_was_set_from_python_is_not_swapped_for_another(capsys):
    load_gin_configs("dqn_cartpole.gin", "MLPNetwork.input_bounds = None")
    Runner(
        "run", create_environment_fn=lambda: gymnasium.make("Acrobot-v1"), num_iterations=0
    ).run_experiment()
    assert evaluate.main(["--checkpoint_dir=run"]) == 1
    assert "Runner.create_environment_fn was <" in capsys.readouterr().err
    assert load_agent("run").num_actions == 3


def test_an_unfinished_episode_is_flagged(weights_only, capsys):
    result = scores(weights_only, capsys, "--steps=3")
    assert (result["partial"], result["returns"]) == (True, [3])


def test_a_failure_of_ffmpeg_is_an_error(monkeypatch):
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: "false")
    with pytest.raises(UserError, match="ffmpeg failed"):
        video.write(Path("play.mp4"), iter(np.zeros((9, 210, 160, 3), np.uint8)), 15)
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_a_record_holds_the_scored_episodes_with_returns_and_estimates(capsys):
    run = train_cartpole(
        "run",
        "DQNAgent.stack_size = 2",
        "Runner.max_steps_per_episode = 10",
        "DQNAgent.epsilon_eval = 0.3",
    )
    flags = ["--checkpoint_dir=run", "--episodes=9", "--num_envs=4", "--json"]
    assert evaluate.main([*flags, "--record=out/steps.npz"]) == 0
    result, steps = json.loads(capsys.readouterr().out), np.load("out/steps.npz")
    assert evaluate.main(flags) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == result["returns"]
    assert np.bincount(steps["game"], steps["score"]).tolist() == result["returns"]
    assert 0 < steps["truncated"].sum() < steps["done"].sum() == 9
    assert result["bias"] == pytest.approx(np.mean(steps["estimate"] - steps["discounted_return"]))

    agent = load_agent(run)
    for game in range(9):
        rows = {name: steps[name][steps["game"] == game] for name in steps}
        states = np.stack([np.vstack([np.zeros(4), rows["obs"][:-1]]), rows["obs"]], axis=-1)
        values = agent.inspect(agent.learner.params, states).outputs
        np.testing.assert_allclose(rows["estimate"], values.max(-1), atol=1e-5)
        returns = rows["discounted_return"]
        np.testing.assert_allclose(returns[:-1], 1 + 0.99 * returns[1:])
        assert (returns[-1] == pytest.approx(1)) != rows["truncated"][-1]


def test_what_makes_a_score_unlike_the_runs_own_is_said(weights_only, capsys):
    def warnings(*flags):
        assert evaluate.main(["--checkpoint_dir=run", "--episodes=2", "--json", *flags]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    config = shutil.copytree(weights_only, Path("run")) / "config.gin"
    result, errors = warnings("--iteration=init")  # These weights soon drop the pole.
    assert (result["truncated"], errors) == (0, "")
    assert "was trained on CartPole-v1, and plays CartPole-v0" in warnings("--game=CartPole-v0")[1]

    for file, then in ((config, " = {}\n"), (config.with_name("run.json"), '": "{}"')):
        file.write_text(
            file.read_text().replace(f"episode{then.format(200)}", f"episode{then.format(3)}")
        )
    result, errors = warnings()
    assert result["truncated"] == 2
    assert "2 of 2 episodes were cut off at 3 steps" in errors


def test_a_setting_added_since_a_run_was_stored_is_no_edit(capsys):
    load_agent(shutil.copytree(ROOT / "tests/stored_runs/format_1", "run"))
    assert "edited" not in capsys.readouterr().err


def test_a_closed_folder_is_named(weights_only, capsys, monkeypatch):
    refuse(monkeypatch, (Path, "stat"), "run.json")
    assert evaluate.main([f"--checkpoint_dir={weights_only}"]) == 1
    assert f"no permission to read {weights_only}" in capsys.readouterr().err
