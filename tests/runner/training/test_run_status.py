"""The time that a run says it has left, against hand calculations."""

from types import SimpleNamespace

import pytest

from runner.config.plan import Plan
from runner.training.run_status import RunStatus
from runner.training.stop_rules import ExactTrainingSteps


def row(eval_rate):
    lengths = [600] * bool(eval_rate)
    played = {"train_episode_returns": [], "train_steps_per_second": 99.0}
    return played | {"eval_steps_per_second": eval_rate, "eval_episode_lengths": lengths}


@pytest.mark.parametrize(
    ("settings", "rows", "expected"),
    [
        ({"schedule": "continuous_train"}, [], "0:06:30 left"),
        ({"evaluate_every": 4}, [row(None)], "0:04:50 left, plus evaluation"),
        ({"evaluation_steps": 500}, [row(100.0)], "0:05:05 left"),
        ({"evaluation_episodes": 5, "evaluate_every": 2}, [row(None), row(100.0)], "0:03:40 left"),
        (
            {"evaluation_episodes": 5, "evaluate_every": 2},
            [row(None), row(100.0), row(None)],
            "0:02:00 left",
        ),
    ],
)
def test_evaluation_counts_at_its_own_speed_or_is_named_apart(settings, rows, expected):
    """Four iterations of 1,000 steps, at 10 a second. This one has made 100."""
    plan = Plan(num_iterations=4, training_steps=1000, **settings)
    rule = ExactTrainingSteps(1000, steps=100)
    training = SimpleNamespace(name="train", rule=rule, seconds=10.0)
    _, text = RunStatus(plan, rows, training, SimpleNamespace(name="eval", rule=None))()
    assert text.endswith(f"no return yet, {expected}")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "return 4.0 over 4 episodes"),
        ({"tasks": ["Pong", "Boxing"], "iterations_per_task": 2}, "return 10.0 over 1 episode,"),
        ({"tasks": ["Pong", "Boxing"], "iterations_per_task": 3}, "no return yet"),
    ],
)
def test_the_recent_return_says_its_episodes_and_is_of_the_current_task(settings, expected):
    rows = [row(None) | {"train_episode_returns": own} for own in ([1, 2], [3], [10])]
    plan = Plan(num_iterations=4, training_steps=1000, **settings)
    training = SimpleNamespace(name="train", rule=ExactTrainingSteps(1000, steps=100), seconds=1.0)
    _, text = RunStatus(plan, rows, training, SimpleNamespace(name="eval", rule=None))()
    assert expected in text
