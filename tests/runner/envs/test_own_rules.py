"""Each environment is played, scored and checked by its own rules."""

import csv
import json
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from replay.disk import storage
from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import collect, evaluate, report, train
from runner.config.plan import Plan
from runner.envs import tasks
from runner.envs.atari_lib import create_atari_environment
from runner.envs.factory import STATISTICS, EnvFactory
from runner.run_experiment import load_gin_configs
from runner.runs.history import History, best_weights_name
from runner.runs.run_directory import RunDirectory
from runner.training.curriculum import Curriculum
from runner.training.loop import Loop
from runner.training.stop_rules import EpisodeCount, ExactTrainingSteps
from tests.helpers import assert_same_outcome, cartpole_flags, metrics, stop_at, train_cartpole


class Dice(gymnasium.Env):
    """Episodes of one to four steps that pay 10 each, and show numbers near 100."""

    observation_space = spaces.Box(0, 200, (4,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.time = self.np_random.integers(1, 5), 0
        return self.roll(), {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "goal": {"long": self.length > 2}, "name": "x", "all": [1, 2]}
        return self.roll(), 10.0, self.time == self.length, False, info

    def roll(self):
        return self.np_random.normal(100, 5, 4).astype(np.float32)


class Showing(gymnasium.Env):
    """Shows `first` at a reset, and `later` after each step."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, first, later):
        self.observation_space, self.first, self.later = space, first, later

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return self.later, 0.0, False, False, {}


class Idle:
    def batch_act(self, observations):
        return np.zeros(len(observations), int)

    def batch_observe(self, *step):
        pass


@gin.configurable
def normalised_dice():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Dice()))


def played(env, rule):
    list(Loop(env, Idle(), None).run(rule))
    return rule


def made(name, **options):
    return EnvFactory(lambda: gymnasium.make(name, **options))


def test_the_cap_is_the_environments_own_unless_a_lower_one_is_bound():
    acrobot = made("Acrobot-v1")
    assert [acrobot.episode_cap(bound) for bound in (None, 200, 900)] == [500, 200, 500]
    assert EnvFactory(lambda: wrappers.TimeLimit(Dice(), 50_000)).episode_cap(None) == 50_000
    unlimited = EnvFactory(Dice)
    assert [unlimited.episode_cap(bound) for bound in (None, 40_000)] == [27_000, 40_000]


@pytest.mark.parametrize(
    ("binding", "cap"),
    [
        ("Runner.seed = 0", 200),
        ("Runner.max_steps_per_episode = 300", 300),
        ("create_gym_environment.environment_name = 'Acrobot-v1'", 500),
        ("Runner.tasks = ['Acrobot-v1']", 500),
    ],
)
def test_the_presets_cap_of_200_is_cartpoles_alone(binding, cap):
    load_gin_configs("dqn_cartpole.gin", binding)
    assert Curriculum(Plan(**gin.get_bindings("Runner"))).describe()["max_steps_per_episode"] == cap


def test_only_atari_clips_rewards_and_only_known_rewards_have_a_range():
    atari, ale = EnvFactory(lambda: create_atari_environment("Pong")), made("ALE/Pong-v5")
    assert [(e.clips_rewards, e.episode_cap(None)) for e in (atari, ale)] == [(True, 27_000)] * 2
    assert (made("Acrobot-v1").clips_rewards, made("Acrobot-v1").reward_range) == (False, (-1, 0))
    assert made("CartPole-v1", sutton_barto_reward=True).reward_range is None
    doubled = EnvFactory(lambda: wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs))
    assert doubled.reward_range is None


@pytest.mark.parametrize(
    ("space", "first", "later", "message"),
    [
        (spaces.Box(0, 1, (1,), np.int32), [0.0], [0.25], "int32 cannot hold"),
        (spaces.Box(0, 255, (1,), np.uint8), [0], [300], "uint8 cannot hold"),
        (spaces.Box(0, 1, (2,)), [0, 0], [0], r"shape \(1,\)"),
        (spaces.Box(0, 1, (2, 2)), np.zeros((2, 2)), np.full((2, 2), 255), "range of 0 to 1"),
        (spaces.Discrete(3), 0, -1, "outside its observation_space"),
        (spaces.MultiBinary(1), [0], [2], "outside its observation_space"),
        (spaces.Dict(a=spaces.Box(0, 1, (), int)), {"a": 0}, {"a": 0.5}, r"\['a'\] has values"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 0}, {}, r"\['a'\] is missing"),
        (spaces.Dict(mission=spaces.Space()), {}, {}, r"\['mission'\] is a Space"),
    ],
)
def test_an_observation_that_its_space_cannot_hold_is_refused(space, first, later, message):
    with pytest.raises(SettingError, match=message):
        EnvFactory(lambda: Showing(space, first, later))


@pytest.mark.parametrize(
    ("other", "message"),
    [(spaces.Box(0, 255, (2, 2)), "uint8 cannot hold"), (spaces.Box(0, 1, (2, 2), np.uint8), "in")],
)
def test_environments_of_one_run_must_agree_in_type_and_range(other, message):
    def showing(space):
        return lambda: Showing(space, np.zeros((2, 2)), np.zeros((2, 2)))

    pixels = showing(spaces.Box(0, 255, (2, 2), np.uint8))
    with pytest.raises(SettingError, match=f"Showing, has .*{message}"):
        Curriculum(Plan(create_environment_fn=pixels, create_eval_environment_fn=showing(other)))


def test_one_object_returned_twice_is_refused_even_under_new_wrappers():
    shared = Dice()
    with pytest.raises(SettingError, match="the same Dice more than once"):
        EnvFactory(lambda: gymnasium.Wrapper(shared))


def test_hidden_state_is_refused_by_name_and_mere_randomness_is_not():
    class Centred(gymnasium.ObservationWrapper):
        mean = 0.0

        def observation(self, observation):
            self.mean += 0.01 * (observation - self.mean)
            return observation - self.mean

    class Bonus(gymnasium.RewardWrapper):
        visits = 0

        def reward(self, reward):
            self.visits += 1
            return reward + 1 / self.visits

    class Unseeded(Dice):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    for wrapper in (Centred, Bonus):
        with pytest.raises(SettingError, match=f"{wrapper.__name__} or Dice keeps state"):
            EnvFactory(lambda wrapper=wrapper: wrapper(Dice()))
    assert EnvFactory(Unseeded).name == "Unseeded"
    plan = Plan(create_environment_fn=lambda: Bonus(Dice()), create_eval_environment_fn=Dice)
    assert Curriculum(plan).first.name == "Dice"


def test_a_new_seed_decides_each_environments_next_episode_across_a_save():
    def next_episodes(seed):
        env, restored = (EnvFactory(Dice).vector(3) for _ in range(2))
        env.reset()
        env.seed(np.random.SeedSequence(seed))
        assert restored.restore(env.state(), lambda _: None) is not None
        return set(np.ravel(restored.reset([False] * 3)))

    assert next_episodes(7) == next_episodes(7)
    assert not next_episodes(7) & next_episodes(8)


@pytest.mark.parametrize("rule", [ExactTrainingSteps(60), EpisodeCount(7)])
def test_scalars_of_the_last_info_are_averaged_over_the_episodes_that_count(rule):
    lengths = np.array(played(EnvFactory(Dice).vector(5), rule).episodes().lengths)
    expected = {"goal/long": (lengths > 2).mean(), "time": lengths.mean()}
    assert rule.info_means() == pytest.approx(expected)


def test_statistics_are_those_of_all_environments_and_are_frozen_for_the_weights():
    seen = []

    class Watched(Dice):
        def roll(self):
            seen.append(super().roll())
            return seen[-1]

    envs = EnvFactory(lambda: wrappers.NormalizeObservation(Watched()))
    seen.clear()
    played(env := envs.vector(3), ExactTrainingSteps(90))
    mean, deviation = np.mean(seen, axis=0), np.std(seen, axis=0)

    weights = {"iteration": 0, "agent_steps": 90}
    frozen = envs.frozen_for(weights | {STATISTICS: env.statistics()}).vector(1)
    for _ in range(3):
        (shown,) = frozen.reset()
        np.testing.assert_allclose(shown, (seen[-1] - mean) / deviation, atol=0.01)
    with pytest.raises(SettingError, match="NormalizeObservation wrapper, and the weights"):
        envs.frozen_for(weights)


def test_a_normalised_run_resumes_exactly_and_reports_raw_returns_and_infos(capsys):
    bindings = [f"import {__name__}", "Runner.create_environment_fn = @normalised_dice"]
    bindings += ["Runner.num_envs = 2", "Runner.num_iterations = 2", "Runner.training_steps = 560"]
    bindings += ["DQNAgent.update_period = 40"]
    reference = train_cartpole("reference", *bindings)
    with stop_at(1_100):  # Each environment has been reseeded by then.
        train.main(cartpole_flags("run", *bindings))
    assert_same_outcome(train_cartpole("run", *bindings), reference)
    assert "did not repeat" not in capsys.readouterr().err

    for phase in ("train", "eval"):
        lengths = (row := metrics("run")[-1])[f"{phase}_episode_lengths"]
        assert row[f"{phase}_episode_returns"] == [10 * length for length in lengths]
        assert row[f"{phase}_info/time"] == pytest.approx(np.mean(lengths))
    saved = storage.load_tree(RunDirectory("run").weights(1))[STATISTICS]["NormalizeObservation.0"]
    np.testing.assert_allclose(saved["mean"], 100, atol=0.5)

    assert evaluate.main(["--checkpoint_dir=run", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] == pytest.approx(10 * result["info"]["time"])


class Unrepeatable(gymnasium.Env):
    """Always shows 0, and pays at random whatever its seed. Episodes take seven steps."""

    observation_space, action_space = Dice.observation_space, Dice.action_space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(4, np.float32), np.random.default_rng().random(), self.time == 7, False, {}


@gin.configurable
def unrepeatable():
    return Unrepeatable()


def test_episodes_that_a_resume_cannot_repeat_are_cut_and_not_joined_to_new_ones():
    bindings = [f"import {__name__}", "Runner.create_environment_fn = @unrepeatable"]
    bindings += ["Runner.num_iterations = 1", "Runner.keep_replay = True"]
    with stop_at(10):
        train.main(cartpole_flags("run", *bindings))
    (row,) = metrics(train_cartpole("run", *bindings))
    assert set(row["train_episode_lengths"]) == {7}
    options = {"observation_dtype": np.float32, "num_buffers": 99}
    dataset = FixedReplayBuffer("run/replay", None, (4,), 1, 999, 1, **options)
    ends = [(len(episode.actions), episode.terminal) for episode in dataset.episodes()]
    assert ends[:3] == [(7, True), (3, False), (7, True)]


def row(task, score):
    return {"task": task, "eval_steps_per_second": 1.0, "eval_average_return": score}


def test_best_weights_and_success_are_kept_by_task():
    run, history = RunDirectory("run"), History({"pong": "Pong", "ALE/Boxing": "ALE/Boxing"})

    def finish(task, score):
        storage.save_tree(run.weights(len(history)), {"iteration": len(history)})
        history.append(row(task, score))
        history.keep_best_weights(run)
        return best("")

    def best(task):
        return storage.load_tree(run.weights(best_weights_name(task)))["iteration"]

    assert finish("ALE/Boxing", 90) == 0 and not history.has_reached(10)
    assert [finish("Pong", -5), finish("Pong", -9), finish("ALE/Boxing", 50)] == [1, 1, 0]
    assert not history.has_reached(10)
    assert history.has_reached({"pong": -5, "ALE/Boxing": 90})
    assert not history.has_reached({"pong": -4, "ALE/Boxing": 0})
    assert finish("Pong", 12) == 4 and history.has_reached(10)
    assert (best("Pong"), best("ALE/Boxing")) == (4, 0)


def test_a_fork_that_leaves_its_parents_tasks_forgets_their_scores():
    history = History()
    for each in (row("Boxing", 90), row("Pong", -5)):
        history.append(each)
    assert history.has_reached(-5) and not history.has_reached(0)


def test_the_protocol_has_each_tasks_cap_and_a_score_must_name_a_task():
    def create():
        return gymnasium.make(tasks.game_or(None))

    settings = {"create_environment_fn": create, "tasks": ["CartPole-v1", "CartPole-v0"]}
    with pytest.warns(DeprecationWarning, match="out of date"):
        protocol = Curriculum(Plan(**settings)).describe()
        with pytest.raises(SettingError, match=r"keys from Runner\.tasks"):
            Curriculum(Plan(**settings, successful_score={"Pong": 1}))
    assert protocol["max_steps_per_episode"] == 500
    assert protocol["max_steps_by_task"] == {"CartPole-v1": 500, "CartPole-v0": 200}


@pytest.mark.slow
def test_statistics_reach_a_dataset_and_a_warm_start_and_infos_reach_the_report():
    bindings = [f"import {__name__}", "Runner.create_environment_fn = @normalised_dice"]
    run = RunDirectory(train_cartpole("run", *bindings, "Runner.num_iterations = 1"))
    saved = storage.load_tree(run.weights(0))[STATISTICS]

    # Statistics that began afresh would show each environment's first observation as 0.
    assert collect.main(["--checkpoint_dir=run", "--steps=64", "--num_envs=64", "--out=data"]) == 0
    options = {"observation_dtype": np.float32, "num_buffers": 99}
    dataset = FixedReplayBuffer("data/replay", None, (4,), 1, 999, 1, **options)
    first = np.array([episode.observations[0] for episode in dataset.episodes()])
    assert abs(first.mean()) < 0.3 and 0.7 < first.std() < 1.3

    warm = [*cartpole_flags("warm", *bindings, "Runner.num_iterations = 0"), "--init_from=run"]
    assert train.main(warm) == 0
    np.testing.assert_equal(
        storage.load_tree(RunDirectory("warm").weights("init"))[STATISTICS], saved
    )

    assert report.main(["run", "--out=report"]) == 0
    with Path("report/runs.csv").open(encoding="utf-8-sig") as file:
        *_, line = csv.DictReader(file)
    assert float(line["eval_info/time"]) == pytest.approx(metrics("run")[0]["eval_info/time"])
