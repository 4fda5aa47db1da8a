import itertools

import numpy as np
import pytest

from runner.envs import SerialVectorEnv
from runner.evaluation import batch_run_evaluation_episodes
from runner.training.loop import Loop
from runner.training.stop_rules import EpisodesPastSteps, TrainingSteps

A = [(0, ""), (0.1, ""), (0.2, "R"), (-0.5, ""), (0, ""), (1, "D")]
B = [(2, "R"), (3, "R"), (-0.6, ""), (0, ""), (1, "D")]


class Scripted:
    """Steps give four values. R is a reset, D a done, and L a lost life."""

    def __init__(self, script):
        self.script, self.resets = enumerate(script, 1), 0

    def reset(self):
        self.resets += 1
        return ("state", 0)

    def step(self, action):
        t, (reward, mark) = next(self.script)
        return (
            ("state", t),
            reward,
            mark in ("D", "L"),
            {"needs_reset": mark == "R", "game_continues": mark == "L"},
        )


class Watcher:
    eval_mode = False

    def __init__(self):
        self.acted_on, self.observed, self.modes = [], [], set()

    def batch_act(self, observations):
        self.modes.add(self.eval_mode)
        self.acted_on.append(list(observations))
        return [0] * len(observations)

    def batch_observe(self, observations, rewards, dones, resets, /):
        self.observed.append((list(observations), list(dones), list(resets)))


def vector(*scripts):
    return SerialVectorEnv([Scripted(script) for script in scripts])


@pytest.mark.parametrize(
    ("first", "steps", "episodes", "scores", "rounds"),
    [
        (A, 2, None, [0.1], 2),
        (A, 5, None, [0.3, 2, 3], 3),
        (A, 6, None, [0.3, 2, 3], 3),
        ([(0, ""), (0, ""), (0, "R"), *A[3:]], None, 4, [0, 2, 3, 0.4], 5),
    ],
)
def test_worked_examples(first, steps, episodes, scores, rounds):
    agent = Watcher()
    returns = batch_run_evaluation_episodes(vector(first, B), agent, steps, episodes)
    assert returns == pytest.approx(scores)
    assert {type(score) for score in returns} == {float}
    assert len(agent.acted_on) == len(agent.observed) == rounds
    assert (agent.modes, agent.eval_mode) == ({True}, False)


def test_the_agent_sees_observations_before_a_restart_and_the_last_round_restarts_nothing():
    agent, env = Watcher(), vector(A, B)
    batch_run_evaluation_episodes(env, agent, 2, None)
    assert agent.observed[0] == ([("state", 1)] * 2, [False, False], [False, True])
    assert agent.acted_on[1] == [("state", 1), ("state", 0)]
    assert agent.observed[1][2] == [True, True]
    assert [e.resets for e in env.envs] == [1, 2]


@pytest.mark.parametrize("budgets", [(None, None), (1, 1)])
def test_exactly_one_budget(budgets):
    with pytest.raises(AssertionError):
        batch_run_evaluation_episodes(vector(A), Watcher(), *budgets)


def run(env, rule, cap=None):
    agent = Watcher()
    list(Loop(env, agent, cap).run(rule))
    return agent


def test_a_game_that_never_ends_is_cut_at_the_cap_in_agent_steps_and_is_not_terminal():
    rule = TrainingSteps(5)
    agent = run(vector(itertools.repeat((1, ""))), rule, cap=3)
    assert rule.episodes() == ([3, 3], [3, 3])  # One environment finishes its episode.
    assert [(done, reset) for _, (done,), (reset,) in agent.observed[:3]] == [
        (0, 0),
        (0, 0),
        (0, 1),
    ]


def test_a_lost_life_is_terminal_for_the_agent_and_the_score_covers_all_lives():
    rule, env = TrainingSteps(1), vector([(1, "L"), (2, ""), (4, "D")])
    agent = run(env, rule)
    assert rule.episodes() == ([7], [3])
    assert [done for _, (done,), _ in agent.observed] == [True, False, True]
    assert agent.acted_on[1] == [("state", 1)]


def test_with_several_environments_episodes_span_turns():
    loop, first, second = Loop(vector(A, A), Watcher(), None), TrainingSteps(4), TrainingSteps(2)
    list(loop.run(first))
    list(loop.run(second))
    assert first.episodes() == ([], [])
    assert second.episodes().returns == pytest.approx([0.3, 0.3])


@pytest.mark.parametrize("seed", range(40))
def test_evaluation_agrees_with_sorting_all_episodes_by_their_start(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 9, size=(rng.integers(1, 5), 60))
    starts = np.cumsum(lengths, axis=1) - lengths
    in_order = [
        int(lengths[at])
        for at in sorted(np.ndindex(lengths.shape), key=lambda at: (starts[at], at[0]))
    ]
    ends, budget = np.cumsum(in_order), int(rng.integers(1, 40))

    def env():
        return vector(
            *([(1, "D" if t == n - 1 else "") for n in row for t in range(n)] for row in lengths)
        )

    assert batch_run_evaluation_episodes(env(), Watcher(), None, budget) == in_order[:budget]
    fitting = in_order[: (ends <= budget).sum()] or [budget]
    assert batch_run_evaluation_episodes(env(), Watcher(), budget, None) == fitting
    run(env(), rule := EpisodesPastSteps(budget))
    assert rule.episodes().returns == in_order[: (ends < budget).sum() + 1]
