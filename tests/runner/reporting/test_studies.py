"""Forks, changing tasks, labels, the table of all iterations, and figures of any measure."""

import io
import json
import math
import shutil
from pathlib import Path

import pytest

from replay.errors import UserError
from runner import report
from runner.reporting import figures, load_report, run_table
from tests.helpers import metrics
from tests.runner.reporting.helpers import notes, write
from tests.runner.reporting.test_bad_runs import write_analysis
from tests.runner.reporting.test_report import EVALUATION, TRAINING, table

PLAIN = {"Runner.interventions": "()"}
RESETS = {"Runner.interventions": "[@Resets()]", "Resets.period": "100"}


def write_fork(folder, parent_seed, returns, settings=PLAIN, seed=None, iteration=1):
    seed = parent_seed if seed is None else seed
    changes = {n: [PLAIN.get(n, "unset"), v] for n, v in settings.items() if v != PLAIN.get(n)}
    changes |= {"Runner.seed": [str(parent_seed), str(seed)]} if seed != parent_seed else {}
    fork = {"parent": "/gone", "iteration": iteration, "seed": parent_seed, "changes": changes}
    return write(folder, "Pong", seed, returns, settings, fork=fork, preset="der")


def test_forks_are_groups_of_their_own_and_begin_at_their_branch_point():
    for seed in (0, 1):
        write(f"runs/a/{seed}", "Pong", seed, [1, 2 + seed, 3, 4], PLAIN, preset="der")
        write_fork(f"runs/b/{seed}", seed, [1, 2 + seed, 3, 4])
        write_fork(f"runs/c/{seed}", seed, [1, 2 + seed, 9, 9 + seed], RESETS, seed=7)
    write_fork("runs/d", 0, [1, 2, 3, 4], iteration=2)
    found = load_report(["runs"])
    assert {
        label: (curve.iterations.tolist(), curve.mean.value.tolist(), curve.seeds[0])
        for label, curve in found.curves[TRAINING]["Pong"].items()
    } == {
        "der": ([0, 1, 2, 3], [1, 2.5, 3, 4], 2),
        "der, fork at 1": ([1, 2, 3], [2.5, 3, 4], 2),
        "der, fork at 1, interventions=[@Resets()]": ([1, 2, 3], [2.5, 9, 9.5], 2),
        "der, fork at 2": ([2, 3], [3, 4], 1),
    }
    assert "share a parent" not in notes(found)
    rows = [row for row in run_table(found) if row["run"] == "runs/d"]
    assert [(row["iteration"], row["fork_iteration"]) for row in rows] == [(2, 2), (3, 2)]
    early = load_report(["runs"], frames=2e6)
    assert {score.group for score in early.comparisons[TRAINING].finals} == {"der"}


def test_forks_that_differ_only_in_an_added_part_or_share_a_parent_are_told_apart():
    write_fork("runs/a", 0, [1, 2, 3], RESETS)
    write_fork("runs/b", 0, [1, 2, 3], RESETS, seed=1)
    write_fork("runs/c", 0, [1, 2, 3], RESETS | {"Resets.period": "5"})
    found = load_report(["runs"])
    assert [(g.label.rsplit(", ")[-1], len(g.runs)) for g in found.groups] == [
        ("period=100", 2),
        ("period=5", 1),
    ]
    assert "period=100 on Pong share a parent" in notes(found)


def write_descendant(folder, parent, iteration, last_return, recorded, **changed):
    """A fork of `parent` with its history, as a run records it or as it is found by its path."""
    before = json.loads((parent / "run.json").read_text())
    settings = {n: v for n, v in before["settings"].items() if n.startswith("Mine.")}
    changes = {f"Mine.{n}": [settings[f"Mine.{n}"], v] for n, v in changed.items()}
    fork = {"parent": str(parent.resolve()), "iteration": iteration, "seed": 0, "changes": changes}
    fork |= {"parent_fork": before.get("fork")} if recorded else {}
    returns = [row["train_average_return"] for row in metrics(parent)][: iteration + 1]
    returns += [last_return] * (3 - iteration)
    settings |= {name: now for name, (_, now) in changes.items()}
    return write(folder, "Pong", 0, returns, settings, fork=fork)


@pytest.mark.parametrize("recorded", [True, False])
def test_forks_of_forks_are_told_apart_by_their_whole_history(recorded):
    root = write("old/root", "Pong", 0, [1, 1, 1, 1], {"Mine.a": "0", "Mine.b": "0"})
    early = write_descendant("old/early", root, 0, 2, recorded, a="1")
    late = write_descendant("old/late", root, 1, 3, recorded, a="1")
    for name, parent, score in [("x", early, 4), ("y", late, 5), ("z", root, 6)]:
        write_descendant(f"runs/{name}", parent, 2, score, recorded, b="1")
    if recorded:
        shutil.rmtree("old")
    found = load_report(["runs"])
    assert {score.group: score.value for score in found.comparisons[TRAINING].finals} == {
        "dqn, fork at 0, a=1, fork at 2, b=1": 4,
        "dqn, fork at 1, a=1, fork at 2, b=1": 5,
        "dqn, fork at 2, b=1": 6,
    }
    shutil.rmtree("old", ignore_errors=True)
    assert len(load_report(["runs"]).groups) == 3


def test_a_parents_setting_is_shown_with_its_value():
    for a in "12":
        root = write(f"runs/{a}", "Pong", 0, [int(a)] * 4, {"Mine.a": a, "Mine.b": "0"})
        write_descendant(f"runs/{a}a", root, 1, 5, True, a="9")
    write_descendant("runs/2b", root, 1, 5, True, b="9")
    groups = load_report(["runs"]).groups
    assert [group.label for group in groups] == [
        "dqn, a=1",
        "dqn, a=1, fork at 1, a=9",
        "dqn, a=2",
        "dqn, a=2, fork at 1, a=9",
        "dqn, a=2, fork at 1, b=9",
    ]
    assert "unset" not in [value for group in groups for value in group.settings.values()]


def test_a_fork_into_another_mode_takes_no_return_from_its_parent():
    changes = {"create_atari_environment.mode": ["None", "1"]}
    fork = {"parent": "/gone", "iteration": 0, "seed": 0, "changes": changes}
    write("run", "Pong", 0, [21, -5], fork=fork, atari={"mode": 1})
    curve = load_report(["run"]).curves[TRAINING]["Pong:mode=1"]["dqn, fork at 0, mode=1"]
    assert curve.mean.value.tolist() == [-5]


def test_switches_are_marked_and_each_task_has_its_evaluation_curve():
    tasks = ["Boxing", "Freeway:mode=3"]

    def row(k):
        return {"task": tasks[k // 2 % 2], f"eval_average_return/{tasks[1 - k // 2 % 2]}": -k}

    write("run", "Boxing", 0, [0] * 5, evaluations=range(5), rows=row, atari={"tasks": tasks})
    found = load_report(["run"])
    (by_group,) = found.curves[f"{EVALUATION} on Boxing"].values()
    assert by_group["dqn"].mean.value.tolist() == [0, 1, -2, -3, 4]
    (axes,) = figures.curves(found, TRAINING, "steps").axes
    assert [line.get_xdata()[0] for line in axes.lines[1:]] == [500_000, 1_000_000]
    assert [text.get_text() for text in axes.texts] == [*tasks, "Boxing"]
    assert [row["task"] for row in run_table(found)] == [row(k)["task"] for k in range(5)]
    assert not any(comparison.aggregates for comparison in found.comparisons.values())


def test_two_spellings_of_a_value_are_one_setting():
    for seed, spelling in enumerate(["[1e3]", "[1000]"]):
        write(f"runs/a/{seed}", "Pong", seed, [1], {"Mine.sizes": spelling, "Mine.n": "1"})
    write("runs/b/0", "Pong", 0, [1], {"Mine.sizes": "[1000.0]", "Mine.n": "2"})
    found = load_report(["runs"])
    assert [len(group.runs) for group in found.groups] == [2, 1]
    assert [name for name in run_table(found)[0] if name.startswith("Mine")] == ["Mine.n"]


def test_labels_are_presets_unless_the_user_names_and_orders_the_groups():
    write("runs/a/0", "Pong", 0, [1], {"Mine.n": "1"}, preset="der")
    write("runs/a/1", "Pong", 1, [1], {"Mine.n": "1"})  # From before presets were recorded.
    write("runs/b/0", "Pong", 0, [1], {"Mine.n": "2"}, preset="quick")
    write("runs/b/1", "Pong", 0, [1], {"Mine.n": "3"}, preset="quick")

    def labels(given=None):
        return [(g.label, len(g.runs)) for g in load_report(["runs"], labels=given).groups]

    assert labels() == [("der", 2), ("quick, n=2", 1), ("quick, n=3", 1)]
    assert labels({"quick, n=3": "C", "runs/a": "A"}) == [("C", 1), ("A", 2), ("quick, n=2", 1)]
    assert labels({"runs/b": "B", "runs/a/1": "old"}) == [
        ("B, n=2", 1),
        ("B, n=3", 1),
        ("old", 1),
        ("der", 1),
    ]
    with pytest.raises(UserError, match=r"'dre' is neither.*'der'; 'quick, n=2'"):
        labels({"dre": "A"})
    with pytest.raises(UserError, match="2 groups with different settings would be called 'der'"):
        labels({"quick, n=2": "der"})


def write_study():
    def logged(k):
        return {"loss": 0.5**k, "coherence": 50 + k}

    for seed, name in enumerate(["'=a'", "'b'"]):
        settings = {"Mine.name": name, "Mine.same": "1"}
        write(f"runs/{seed}", "Pong", seed, [3, None], settings, rows=logged)
    write_analysis(Path("runs/0"), [7, 8], returns=[3, "nan"], srank=5)
    with Path("runs/0/coherence/batch_size_64/diagnostics.csv").open("a") as file:
        file.write("\n-1,nan,6,9")


def test_one_table_holds_every_iteration_and_never_pools_two_kinds_of_coherence(monkeypatch):
    monkeypatch.setattr("runner.reporting.page._image", lambda *_: "")
    write_study()
    assert report.main(["runs", "--label=runs/1 as =B"]) == 0
    names = ["group", "seed", "iteration", "steps", "Mine.name", "train_average_return", "loss"]
    names += ["coherence", "coherence in training", "measured"]
    assert [[row[name] for name in names] for row in table("runs")] == [
        ["'=B", "1", "0", "250000", "'b'", "3", "1", "", "50", ""],
        ["'=B", "1", "1", "500000", "'b'", "", "0.5", "", "51", ""],
        ["dqn", "0", "-1", "0", "'=a'", "", "", "6", "", "on 64 states"],
        ["dqn", "0", "0", "250000", "'=a'", "3", "1", "7", "50", "on 64 states"],
        ["dqn", "0", "1", "500000", "'=a'", "", "0.5", "8", "51", "on 64 states"],
    ]
    rows = run_table(["runs"])
    assert rows[0].keys() == table("runs")[0].keys() - {"Mine.same"}
    assert ([row["srank"] for row in rows[:3]], math.isnan(rows[3]["srank"])) == ([9, 5, 5], True)


def test_an_environments_own_numbers_reach_the_table():
    logged = [{"train_info/success": 0.25}, {"eval_info/wood": 3.0}]
    write("run", "Pong", 0, [1, 2], rows=logged.__getitem__)
    columns = [[row[n] for row in run_table(["run"])] for n in logged[0] | logged[1]]
    assert columns == [pytest.approx(own, nan_ok=True) for own in ([0.25, math.nan], [math.nan, 3])]


def test_any_measure_is_drawn_against_any_other_with_truetype_fonts():
    write_study()
    found = load_report(["runs"])
    figure = figures.scatter(found, "loss", "coherence")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 7], [0.5, 8]]
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue()
    assert b"/Type3" not in pdf.getvalue()
    (axes,) = figures.curves(found, "loss", "iterations").axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 1], [1, 0.5]]
    assert axes.xaxis.get_zorder() < axes.collections[0].get_zorder()  # The grid, and a band.


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--plot=loss vs coherance", "No run has 'coherance'. Did you mean"),
        ("--label=runs=A", "Write it like"),
        ("--x_axis=days", "frames|steps"),
        ("--normalisation=none.csv", "no such file"),
    ],
)
def test_a_mistaken_flag_writes_nothing(flag, message, capsys):
    write_study()
    assert report.main(["runs", flag]) == 1
    assert message in capsys.readouterr().err
    assert not Path("report").exists()
