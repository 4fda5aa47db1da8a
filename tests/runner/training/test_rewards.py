"""Rewards are clipped only where the protocol or the user says so, and a support holds them."""

import gzip
import re
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replay.dopamine import interchange
from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import export, run_experiment, train
from runner.reporting import load_report
from tests.helpers import cartpole_flags, metrics, slow_except
from tests.runner.config.helpers import as_an_older_run


@gin.configurable
class Arms(gymnasium.Env):
    """Arm 0 pays 1. Arm 1 pays the `prize` half of the time, once `after` pulls in a row were 1."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, prize=10, after=0, length=1):
        self.prize, self.after, self.length = prize, after, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.streak = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        wins = self.streak >= self.after and self.np_random.random() < 0.5
        self.steps, self.streak = self.steps + 1, action * (self.streak + 1)
        reward = self.prize * wins if action else float(not self.after)
        return np.ones(1, np.float32), reward, self.steps == self.length, False, {}


ARMS = ("import tests.runner.training.test_rewards", "Runner.create_environment_fn = @Arms")
BRIEF = ("Runner.num_iterations = 1", "Runner.training_steps = 40", "Runner.keep_replay = True")
NARROW = ("RainbowAgent.vmin = -10", "RainbowAgent.vmax = 10")


def rainbow(*bindings, run="run"):
    run_experiment.load_gin_configs(
        "rainbow_cartpole.gin", ["MLPNetwork.hidden_units = 16", *bindings]
    )
    return run_experiment.create_runner(run)


def game(name):
    return f"create_gym_environment.environment_name = '{name}'"


@pytest.mark.slow
@pytest.mark.parametrize(("clips", "score"), [(None, 5), (True, 1)])
def test_the_bandits_best_arm_is_found_unless_rewards_are_clipped(clips, score):
    settings = ("Runner.training_steps = 700", "Runner.evaluation_steps = 1000")
    learning = ("Agent.epsilon_train = 1.0", "create_optimizer.learning_rate = 0.01")
    flags = cartpole_flags("run", *ARMS, *settings, *learning, f"Agent.clip_rewards = {clips}")
    assert train.main(flags) == 0
    assert metrics("run")[-1]["eval_average_return"] == pytest.approx(score, rel=0.1)


def test_a_dataset_holds_what_was_paid_and_an_export_what_was_learned_from():
    for seed, (clips, exported) in enumerate([(None, {0, 1, 10}), (True, {0, 1})]):
        settings = (f"Agent.clip_rewards = {clips}", "Agent.epsilon_train = 1.0")
        flags = cartpole_flags(f"runs/{seed}", *ARMS, *BRIEF, *settings, f"Runner.seed = {seed}")
        assert train.main(flags) == 0
        kept = FixedReplayBuffer(
            f"runs/{seed}/replay", None, (1,), 1, 1, 1, observation_dtype=np.float32
        )
        assert {float(episode.rewards[0]) for episode in kept.episodes()} == {0, 1, 10}
        assert export.main([f"--replay_dir=runs/{seed}", f"--out=out/{seed}"]) == 0
        (path,) = Path(f"out/{seed}").glob(f"{interchange.column_file('reward')}*")
        with gzip.open(path) as file:
            assert set(np.load(file).tolist()) == exported
        assert run_experiment.load_agent(f"runs/{seed}").clip_rewards is bool(clips)
    labels = [group.label for group in load_report(["runs"]).groups]
    assert len(labels) == 2 and all("clip_rewards" in label for label in labels)


SUPPORTS = [
    ("Acrobot-v1", 0.99, -100, 0),
    ("CartPole-v1", 0.99, 0, 100),
    ("CartPole-v1", 0.995, 0, 200),
    ("MountainCar-v0", 0.9, -10, 0),
    ("FrozenLake-v1", 0.99, 0, 1),
]


@pytest.mark.parametrize(("name", "gamma", "low", "high"), slow_except(SUPPORTS, SUPPORTS[0]))
def test_the_preset_has_the_support_of_the_task_and_stores_its_numbers(name, gamma, low, high):
    runner = rainbow(game(name), f"Agent.gamma = {gamma}")
    assert runner.agent.support[[0, -1]].tolist() == [low, high]
    assert f"RainbowAgent.vmin = {low:.1f}\n" in runner.settings_text()


@pytest.mark.parametrize(
    ("bindings", "advice"),
    [
        # The sum of 0.99 ** t is 99.3 over 500 steps, and 86.6 over 200.
        ((game("Acrobot-v1"), "RainbowAgent.vmin = -10"), "vmin to -100 or less"),
        (NARROW, "vmax to 87 or more"),
        ((*ARMS, *NARROW, "Arms.prize = 100"), "vmax to 100 or more"),
        ((*ARMS, *NARROW, "Arms.prize = -100"), "vmin to -100 or less"),
        ((*ARMS, *NARROW, "Arms.prize = 2", "Arms.length = 50"), "vmax to .. or more"),
        (("Agent.clip_rewards = True", "Agent.vmin = -9", "Agent.vmax = 0"), "a positive Rainbow"),
    ],
)
def test_a_support_that_cannot_hold_the_returns_is_refused(bindings, advice):
    with pytest.raises(SettingError, match=advice):
        rainbow(*bindings)
    assert not Path("run").exists()


@pytest.mark.parametrize("bindings", [ARMS, ("Agent.clip_rewards = True",)])
def test_a_support_that_fits_or_that_is_dopamines_is_accepted(bindings):
    assert rainbow(*bindings, *NARROW).agent.vmax == 10


@pytest.mark.slow
def test_a_run_stops_when_only_training_shows_larger_returns():
    """Random play does not pull one arm 30 times in a row."""
    settings = (*ARMS, *NARROW, *BRIEF, "Arms.after = 30", "Arms.length = 40")

    def pulling_arm_1(run, prize):
        runner = rainbow(*settings, f"Arms.prize = {prize}", run=run)
        runner.agent.epsilon_train = 0.0
        runner.agent.policy = lambda outputs, key: np.ones(len(outputs), int)
        runner.run_experiment()

    pulling_arm_1("fits", 1)
    assert metrics("fits")[0]["train_average_return"] > 0
    with pytest.raises(SettingError, match=r"has stopped.* RainbowAgent.vmax to \d+ or more"):
        pulling_arm_1("narrow", 100)
    assert run_experiment.load_agent("narrow").vmax == 10


@pytest.mark.slow
def test_a_stored_run_keeps_the_support_that_the_preset_had():
    flags = [*cartpole_flags("run", *BRIEF, agent="rainbow"), "--game=Acrobot-v1"]
    assert train.main(flags) == 0
    for path in (Path("run/run.json"), Path("run/config.gin")):
        text = re.sub(r"(vmax\W+)0\.0", r"\g<1>100.0", path.read_text())
        path.write_text(text.replace("-100.0", "0.0"))
    as_an_older_run("run")
    assert train.main([*flags, "--gin_bindings=Runner.num_iterations = 2"]) == 0
    assert len(metrics("run")) == 2
    assert run_experiment.load_agent("run").support[[0, -1]].tolist() == [0, 100]
