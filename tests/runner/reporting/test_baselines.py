import json
from pathlib import Path

import pytest

from benchmarks.synthetic_runs import write_run
from replay.errors import UserError
from runner.reporting import load_report
from tests.runner.reporting.test_report import TRAINING

RUNS = [[-20.5, 1234.25, 3], [-19, 0.5, 4]]
IN_SEQUENCE = [(k, value) for run in RUNS for k, value in enumerate(run)]
HEADER = "Iteration,Value,Agent\n"
CSV = HEADER + "".join(f"{k},{value},Café\n" for k, value in IN_SEQUENCE)
GERMAN = CSV.replace(",", ";").replace(".", ",")


def write_json(name, points):
    Path(name).write_text(
        json.dumps([{"Iteration": k, "Value": v, "Agent": "A"} for k, v in points])
    )


def read(*baselines, paths=()):
    return {
        (group.label, game): [run.series[TRAINING].tolist() for run in runs]
        for group in load_report(paths, baselines).groups
        for game, runs in group.games.items()
    }


def test_dopamines_folder_with_interleaved_runs_and_chart_specifications():
    write_json("pong.json", IN_SEQUENCE)
    write_json("pong_Impala.json", sorted(IN_SEQUENCE, key=lambda point: point[0])[:-1])
    Path("airraid.vg.json").write_text('{"$schema": "vega-lite", "data": {}}')
    expected = {
        ("A, published", "Pong"): RUNS,
        ("A (Impala), published", "Pong"): [RUNS[0], RUNS[1][:2]],
    }
    assert read(".") == read(".", "pong.json", Path("pong.json").resolve()) == expected
    assert "airraid" not in "".join(load_report([], ["."]).notes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CSV, "utf-8"),
        (CSV.replace("\n", "\r\n"), "utf-8-sig"),
        (CSV.replace("\n", "\r"), "utf-8"),
        (CSV.replace(",", "\t"), "utf-16"),
        (GERMAN, "cp1252"),
        (GERMAN.replace("Agent", "Agent;Source (author, year)"), "cp1252"),
        ("sep=;\n" + GERMAN.replace("1234", "1.234"), "utf-8"),
        (GERMAN.replace("1234", "1\N{NO-BREAK SPACE}234"), "utf-8"),
        (CSV.replace("1234.25", '"1,234.25"').replace("-", "\N{MINUS SIGN}"), "utf-8"),
        ("My results; final,,\n\n" + CSV.replace("\n", ",,\n,,,,\n"), "utf-8"),
        (CSV.replace(HEADER, ' ITERATION ,"value",agent\n').replace(",C", ", C"), "utf-8"),
        ("".join(f",{line}\n" for line in CSV.replace("\n1,", "\n1.0,").split()), "utf-8"),
    ],
)
def test_csv_as_spreadsheets_save_it(text, encoding):
    Path("Pong.CSV").write_bytes(text.encode(encoding))
    assert read("Pong.CSV") == read(".") == {("Café, published", "Pong"): RUNS}


def test_utf_8_is_not_taken_for_windows_1252():
    Path("pong.csv").write_text(HEADER + "0,\N{MINUS SIGN}20.5,DQN\n1,2,DQN\n", "utf-8")
    assert read("pong.csv") == {("DQN, published", "Pong"): [[-20.5, 2]]}


def test_columns_can_name_the_game_and_the_seed():
    rows = ["b,0,1,A,ms_pacman", "a,0,2,A,ms_pacman", "a,1,3,A,ms_pacman", "a,0,4,A,Pong"]
    Path("all.csv").write_text("\n".join(["Seed,Iteration,Value,Agent,Game", *rows]))
    assert read("all.csv") == {
        ("A, published", "MsPacman"): [[2, 3], [1]],
        ("A, published", "Pong"): [[4]],
    }


def test_names_that_differ_only_in_case_are_one_agent_and_one_game():
    rows = ["0,1,DQN,Pong", "1,2,dqn,pong", "0,3,Dqn,PONG", "1,4,DQN,Pong"]
    Path("a.csv").write_text("\n".join(["Iteration,Value,Agent,Game", *rows]))
    Path("pong.csv").write_text(HEADER + "0,5,dqn\n")
    assert read("a.csv", "pong.csv") == {("DQN, published", "Pong"): [[1, 2], [3, 4], [5]]}


def test_a_table_may_count_its_iterations_from_1():
    Path("pong.csv").write_text(HEADER + "1,3,A\n2,5,A\n")
    curve = load_report([], ["pong.csv"]).curves[TRAINING]["Pong"]["A, published"]
    assert (curve.frames.tolist(), curve.mean.value.tolist()) == ([1e6, 2e6], [3, 5])


def test_a_file_that_is_not_used_is_named():
    write_run(Path("run"), "Pong", 0, [1])
    for name in ("pong.json", "results.json"):
        write_json(name, IN_SEQUENCE)
    Path("pong_CNN.json").write_text("[")
    notes = "\n".join(load_report(["run"], [".", "results.json"]).notes)
    assert "pong_CNN.json is not JSON" in notes
    assert "results.json is of no game that the runs played" in notes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("pong.vg.json", '{"$schema": "vega-lite"}', "describes a chart"),
        ("pong.json", '{"a": 1}', "is not a list"),
        ("pong.json", "[]", "holds no point"),
        ("pong.json", '[{"Iteration": 0, "Agent": "A"}]', "point 1 has no Value"),
        ("pong.json", '[{"Iteration": 0.5, "Value": 1, "Agent": "A"}]', "iteration 0.5"),
        ("pong.xlsx", "PK", "Save it as CSV"),
        ("pong.csv", "Iteration,Score,Agent\n0,1,A", "no column Value"),
        ("pong.csv", HEADER + "0,1,A\n1,high,A", "line 3 has 'high'"),
        ("pong.csv", HEADER + "0,1,5,A", "line 2 has more cells"),
        ("pong.csv", "Iteration;Value;Agent\n0;1.234;A", "line 2 has '1.234', which could be"),
        ("pong.csv", "Iteration,Value,Agent,Seed\n0,1,A,0\n0,2,A,0", "twice"),
    ],
)
def test_the_cause_of_a_refusal_is_named(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(name)
