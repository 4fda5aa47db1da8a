import json
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from wandb.proto import wandb_internal_pb2

from runner.runs.run_directory import RunDirectory
from runner.training.sinks import wandb_sink
from tests.helpers import ROOT, assert_same_outcome, metrics, stop_at, train_cartpole


def records(path):
    """After a header of 7 bytes it is a LevelDB log: blocks of (checksum, length, kind, data)."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32_768) in range(1, 7):
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # Whole, or the last part.
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


@pytest.fixture
def offline_wandb(monkeypatch):
    with mock.patch.dict(os.environ, WANDB_MODE="offline"):
        for folder in ("CONFIG", "CACHE", "DATA"):
            os.environ[f"WANDB_{folder}_DIR"] = str(Path(folder).resolve())
        yield
        wandb_sink.library().teardown()


def test_wandb_gets_only_the_settings_and_the_metrics(offline_wandb, tmp_path):
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "private-remote"], check=True)
    run = RunDirectory(shutil.copytree(ROOT / "tests/stored_runs/format_2", tmp_path / "run"))
    described = json.loads(run.run_json.read_text())
    described["settings"] |= {"Runner.replay_dir": "'private/data'", "mine.id": "'ALE/Pong-v5'"}
    described["settings"] |= {"mine.files": repr([str(tmp_path)]), "mine.home": "'~/private'"}
    run.run_json.write_text(json.dumps(described))
    with wandb_sink.opened("mine", run, metrics(run.root)):
        print("private output")

    (path,) = run.root.glob("wandb/offline-*/*.wandb")
    sent = list(records(path))
    kinds = {record.WhichOneof("record_type") for record in sent}
    assert (
        {"run", "history"} <= kinds <= {"header", "run", "history", "summary", "telemetry", "exit"}
    )
    assert list(path.parent.glob("files/*")) == []
    text = "".join(map(str, sent))
    private = [tmp_path.name, "private", sys.prefix, platform.release()]
    assert [each for each in private if each in text] == []
    assert not any(record.run.host or record.run.HasField("git") for record in sent)
    assert "ALE/Pong-v5" in text
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_wandb_gets_every_iteration_under_one_id(offline_wandb):
    with stop_at(170):
        train_cartpole("run", "Runner.wandb_project = 'mine'")
    train_cartpole("run", "Runner.wandb_project = 'mine'")
    assert_same_outcome("run", train_cartpole("plain"))

    files = sorted(Path("run/wandb").glob("offline-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{Path('run/wandb/id').read_text()}.wandb"}
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records(files[-1])
        if record.HasField("history")
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == [
        (row["iteration"], row["loss"]) for row in metrics("run")
    ]
