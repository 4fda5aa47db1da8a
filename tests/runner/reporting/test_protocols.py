"""Runs that played by different rules are never pooled, ranked together or drawn on one panel."""

import pytest

from runner.reporting import load_report
from tests.runner.reporting.helpers import write
from tests.runner.reporting.test_baselines import write_json
from tests.runner.reporting.test_report import TRAINING, dump


def rankings(found):
    return [list(comparison.by_game) for comparison in found.comparisons.values()]


@pytest.mark.parametrize(
    "other",
    [{"max_steps_per_episode": 500}, {"clips_rewards": False}, {"an_entry_of_tomorrow": "x"}],
)
@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_any_entry_of_the_protocol_keeps_runs_apart(other, agent):
    usual = {"game": "CartPole-v1", "max_steps_per_episode": 200}
    write("runs/a", "CartPole-v1", 0, [200], protocol=usual)
    settings = {"create_agent.agent_name": repr(agent)}
    write("runs/b", "CartPole-v1", 1, [300], settings, protocol=usual | other)
    found = load_report(["runs"])
    scores = [[score.value for score in each.finals] for each in found.comparisons.values()]
    assert scores == [[200], [300]]
    assert not any(each.improvements for each in found.comparisons.values())
    assert [len(by_group) for by_group in found.curves[TRAINING].values()] == [1, 1]
    ((name, value),) = other.items()
    assert f"CartPole-v1 ({name}={value})" in found.curves[TRAINING]


def test_entries_that_differ_only_between_games_split_nothing():
    for agent in ("dqn", "ppo"):
        for game, own in [("Seaquest", {"corrected_seaquest": True}), ("Freeway", {})]:
            protocol = {"game": f"{game}-MinAtar", "max_steps_per_episode": len(game)} | own
            settings = {"create_agent.agent_name": repr(agent)}
            write(f"runs/{agent}/{game}", game, 0, [1], settings, protocol=protocol)
    found = load_report(["runs"])
    assert rankings(found) == [["dqn", "ppo"]]
    assert found.comparisons[TRAINING].games == ["Freeway-MinAtar", "Seaquest-MinAtar"]


def test_the_corrected_seaquest_is_never_pooled_with_the_earlier_one():
    old = {"game": "Seaquest-MinAtar"}
    write("runs/old", "Seaquest", 0, [50], protocol=old)
    write("runs/new", "Seaquest", 0, [5], protocol=old | {"corrected_seaquest": True})
    found = load_report(["runs"])
    assert rankings(found) == [["dqn, corrected_seaquest=True"], ["dqn"]]


def test_published_curves_join_the_runs_that_agree_with_what_they_record():
    for name, own in [("a", {"frame_size": 84}), ("b", {"frame_size": 42})]:
        write(f"runs/{name}", "Pong", 0, [1], {"Mine.name": name}, atari=own)
    write("runs/c", "Pong", 0, [1], {"Mine.name": "c"}, atari={"sticky_actions": False})
    write_json("pong.json", [(0, 1)])
    log = {"iteration_0": {"train_average_return": [1.0], "train_episode_lengths": [250_000]}}
    dump("runs/Pong/logs/log_0", log)
    assert rankings(load_report(["runs"], ["pong.json"])) == [
        ["dqn, name=a", "A, published"],
        ["dqn, name=b", "A, published"],
        ["dqn, name=c"],
        ["Dopamine runs"],
    ]
    both = load_report(["runs/a", "runs/Pong"])
    assert rankings(both) == [["Dopamine runs", "dqn"]]
