import csv
import functools
import itertools
import logging
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest

from agents import DQNAgent, MLPNetwork, PPOAgent
from runner.batch_training import train_agent_batch_with_evaluation
from runner.envs import SerialVectorEnv
from runner.evaluation import batch_run_evaluation_episodes
from runner.reporting import load_report, run_table
from tests.helpers import snapshot
from tests.runner.analysis.helpers import Output, attempt, perceptron
from tests.runner.reporting.helpers import write
from tests.runner.training.test_loop import Scripted, Watcher, vector


class Saver(Watcher):
    def __init__(self):
        super().__init__()
        self.saves = []

    def save(self, directory):
        self.saves.append(Path(directory).name)

    def get_statistics(self):
        return [("rounds", len(self.observed))]


def endless(count=2):
    return vector(*(itertools.cycle([(1, ""), (1, ""), (1, "D")]) for _ in range(count)))


def scoring(*scores):
    return vector([(score, "D") for score in scores])


def table():
    with Path("out/scores.txt").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_hooks_logs_evaluations_and_saves(caplog):
    agent, calls = Saver(), []
    caplog.set_level(logging.INFO)
    train_agent_batch_with_evaluation(
        agent,
        endless(),
        15,
        None,
        2,
        5,
        "out",
        step_offset=2,
        eval_env=scoring(1, 3, 2, 2, 0, 9),
        log_interval=8,
        step_hooks=[lambda env, hooked, t: calls.append((t, hooked.eval_mode))],
    )
    assert calls == [(t, False) for t in range(3, 17)]
    assert agent.saves == ["best", "best", "16_finish"]  # An equal mean is not better.
    rows = table()
    assert " ".join(rows[0]) == "steps episodes elapsed mean median stdev max min rounds"
    assert [[float(row[name]) for name in row if name != "elapsed"] for row in rows] == [
        [6, 0, 2, 2, 2**0.5, 3, 1, 4],
        [10, 2, 2, 2, 0, 2, 2, 8],
        [16, 4, 4.5, 4.5, 40.5**0.5, 9, 0, 13],
    ]
    assert "step 8: 2 episodes, mean return 3" in caplog.text


def test_a_round_that_passes_several_multiples_evaluates_once():
    train_agent_batch_with_evaluation(Saver(), endless(7), 14, None, 1, 2, "out")
    assert [(row["steps"], row["stdev"]) for row in table()] == [("7", "0.0"), ("14", "0.0")]


def test_a_successful_score_of_zero_stops_the_run():
    agent, scores = Saver(), scoring(-1, 0, 5)
    train_agent_batch_with_evaluation(
        agent, endless(), 99, None, 1, 2, "out", eval_env=scores, successful_score=0
    )
    assert agent.saves == ["best", "best", "4_finish"]


def test_training_restarts_after_an_evaluation_in_its_own_environments():
    agent = Saver()
    train_agent_batch_with_evaluation(agent, endless(1), 3, 2, None, 2, "out", 50)
    assert [seen for ((_, seen),) in agent.acted_on] == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_saves_and_closes(error, monkeypatch):
    agent, closed = Saver(), []
    monkeypatch.setattr(Scripted, "close", lambda env: closed.append(env), raising=False)

    def hook(env, agent, t):
        if t == 3:
            raise error

    with pytest.raises(error):
        train_agent_batch_with_evaluation(
            agent, endless(), 9, None, 1, 9, "out", eval_env=scoring(), step_hooks=[hook]
        )
    assert (agent.saves, len(closed)) == (["4_except"], 3)


def test_a_report_reads_any_agents_training_across_two_calls():
    for offset, scores in [(0, [1, 3, 9]), (12, [5, 7])]:  # The second goes on from an older save.
        steps = offset + 6 * len(scores)
        train_agent_batch_with_evaluation(
            Saver(),
            endless(),
            steps,
            None,
            1,
            6,
            "out",
            step_offset=offset,
            eval_env=scoring(*scores),
        )
    found = load_report(["out"])
    assert [
        (
            row["group"],
            row["state"],
            row["steps"],
            row["train_average_return"],
            row["eval_average_return"],
        )
        for row in run_table(found)
    ] == [("Saver", "finished", 6 * k, 3, score) for k, score in enumerate([1, 3, 5, 7], 1)]
    assert "does not record all its settings" in "\n".join(found.notes)


def test_a_run_that_is_in_the_folder_stays_as_it_is():
    before = snapshot(write("out", "Pong", 0, [1]))
    with pytest.raises(ValueError, match="holds another run"):
        train_agent_batch_with_evaluation(Saver(), endless(), 6, None, 1, 6, "out")
    assert snapshot("out") == before


@pytest.mark.slow
def test_our_agents_are_rebuilt_for_analysis_and_grouped_by_their_settings():
    bounds = [[-3, -3, -1, -3], [3, 3, 1, 3]]
    spaces = {"num_actions": 2, "observation_shape": (4,), "observation_dtype": np.float32}
    network = functools.partial(MLPNetwork, hidden_units=16, input_bounds=bounds)
    gin.parse_config(["ReplayBuffer.replay_capacity = 500"])
    for name, rate in [("a", 0.01), ("b", 0.001)]:
        gin.bind_parameter("create_optimizer.learning_rate", rate)
        agent = DQNAgent(**spaces, network=network, min_replay_history=50, seed=3)
        envs = SerialVectorEnv([gymnasium.make("CartPole-v1") for _ in range(2)])
        train_agent_batch_with_evaluation(agent, envs, 200, None, 2, 100, f"runs/{name}")
    gin.clear_config()
    assert attempt("runs") == 0

    output, weights = Output("runs/b"), agent.weights()
    assert output["checkpoints.npy"].tolist() == [-1, 0, 1]
    layers = [(weights[n]["kernel"], weights[n]["bias"]) for n in ("dense_0", "dense_1")]
    _, features = perceptron(output["states.npz"]["state"], layers, bounds)
    np.testing.assert_allclose(output["features.npy"][-1], features, atol=1e-5)
    found = load_report(["runs"])
    assert list(found.curves["coherence on 64 states"]["CartPole-v1"]) == [
        "dqn, learning_rate=0.01",
        "dqn, learning_rate=0.001",
    ]
    assert "does not record" not in "\n".join(found.notes)


class Chain(gymnasium.Env):
    """Action k advances state k, and finishing pays 1."""

    SIZE = 2

    def __init__(self, episodic):
        self.episodic = episodic

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.observe(), {}

    def step(self, action):
        is_right = action == self.state
        self.state += is_right
        finished = self.state == self.SIZE
        done = finished or (self.episodic and not is_right)
        return self.observe(), float(finished), done, False, {}

    def observe(self):
        return np.eye(self.SIZE + 1, dtype=np.float32)[self.state]


@pytest.mark.slow
@pytest.mark.parametrize("episodic", [True, False])
@pytest.mark.parametrize(
    ("agent_type", "settings", "episodes", "needed"),
    [
        (DQNAgent, {"min_replay_history": 50, "target_update_period": 50, "gamma": 0.9}, 10, 10),
        (PPOAgent, {"rollout_length": 16}, 100, 81),
    ],
)
def test_the_toy_chain_is_learnt_and_survives_a_save(
    agent_type, settings, episodes, needed, episodic
):
    gin.parse_config(
        ["ReplayBuffer.replay_capacity = 5000", "create_optimizer.learning_rate = 0.01"]
    )
    network = functools.partial(MLPNetwork, hidden_units=16)
    spaces = {"num_actions": 2, "observation_shape": (3,), "observation_dtype": np.float32}
    cap = None if episodic else 2

    def chains():
        return SerialVectorEnv([Chain(episodic) for _ in range(2)])

    def train_and_test(agent, steps):
        train_agent_batch_with_evaluation(
            agent, chains(), steps, None, episodes, 200, "out", cap, successful_score=1
        )
        return batch_run_evaluation_episodes(chains(), agent, None, episodes, cap)

    scores = train_and_test(agent_type(**spaces, **settings, network=network), 10_000)
    assert sum(scores) >= needed
    (saved,) = Path("out").glob("*_finish")
    assert saved.name != "10000_finish"

    loaded = agent_type(**spaces, **settings, network=network, seed=1)
    loaded.load(saved)
    assert not loaded.replay.is_empty()
    assert train_and_test(loaded, 0) == scores
