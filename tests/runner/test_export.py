import json
import shutil
from pathlib import Path

import pytest

from runner import export
from tests.helpers import ROOT, flip_a_bit, snapshot


@pytest.fixture
def replay():
    return Path(shutil.copytree(ROOT / "tests/stored_runs/format_1", "run")) / "replay"


def test_a_segment_number_that_a_killed_save_left_unused_is_no_gap(replay, capsys):
    assert export.main(["--replay_dir=run", "--out=whole"]) == 0
    shutil.rmtree("run/checkpoints")
    for number in (4, 3):
        (replay / f"segment.{number}.safetensors").rename(replay / f"segment.1{number}.safetensors")
    shutil.copy(replay / "segment.2.safetensors", replay / "segment.5.safetensors")
    assert export.main(["--replay_dir=run", "--out=again"]) == 0
    assert "Warning" not in capsys.readouterr().err
    assert snapshot("again") == snapshot("whole")
    described = json.loads(Path("whole/dataset.json").read_text())
    assert (described["protocol"]["game"], described["shards"]) == ("CartPole-v1", 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "run/replay lacks segment.2.safetensors"),
        ("missing, with no saves", "run/replay lacks a segment: none holds rows"),
        ("damaged", "segment.2.safetensors is damaged"),
    ],
)
def test_a_replay_that_is_not_whole_is_refused(replay, fault, message, capsys):
    (flip_a_bit if fault == "damaged" else Path.unlink)(replay / "segment.2.safetensors")
    if "no saves" in fault:
        shutil.rmtree("run/checkpoints")
    assert export.main(["--replay_dir=run", "--out=shards"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("shards").exists()
