import json
import struct
from pathlib import Path

from wandb.proto import wandb_internal_pb2

from tests.helpers import assert_same_outcome, metrics, stop_at, train_cartpole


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


def test_offline_it_gets_every_iteration_under_one_id(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(Path(folder).resolve()))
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
