"""Every command that reads a diverged run says so."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from replay.disk import storage
from runner import evaluate, export, train
from runner.run_experiment import load_agent
from runner.runs import divergence
from runner.runs.run_directory import RunDirectory
from tests.helpers import cartpole_flags, metrics, train_cartpole
from tests.runner.analysis.helpers import analyse
from tests.runner.analysis.test_dopamine_runs import cartpole, write_checkpoint


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("divergence") / "run")


@pytest.fixture
def run(trained):
    return RunDirectory(shutil.copytree(trained, "run"))


def log_losses(run, losses):
    rows = [row | {"loss": loss} for row, loss in zip(metrics(run.root), losses, strict=True)]
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))


def spoil_weights(run, *iterations):
    for path in map(run.weights, iterations):
        saved = storage.load_tree(path)
        params = jax.tree.map(lambda leaf: leaf * np.float32("nan"), saved["params"])
        storage.save_tree(path, saved | {"params": params})


def test_a_record_a_lost_loss_and_lost_weights_each_tell(run):
    assert divergence.describe(run) is None
    divergence.record(run, agent_steps=1234, update=56)
    assert "run diverged at update 56 (step 1,234)" in divergence.describe(run)
    divergence.clear(run)
    for losses, first in [([1, None, None], 1), ([1, 1, np.inf], 2), ([None] * 3, 0)]:
        log_losses(run, losses)
        assert divergence.describe(run).endswith(f"by iteration {first}.")
    log_losses(run, [None, 1, 1])
    assert divergence.describe(run) is None
    spoil_weights(run, 1, 2)
    run.metrics.write_text("{\n")
    assert divergence.describe(run).endswith("by iteration 1.")


def test_every_command_names_the_divergence(run, capsys, monkeypatch):
    monkeypatch.setattr("runner.analysis.plot.save", lambda *_: None)
    divergence.record(run, agent_steps=310, update=70)
    for read in (
        lambda: load_agent("run"),
        lambda: analyse("run"),
        lambda: export.main(["--replay_dir=run", "--out=a"]),
        lambda: export.main(["--replay_dir=run/replay", "--out=b"]),
        lambda: train.main(
            [*cartpole_flags("new", "Runner.num_iterations = 0"), "--init_from=run"]
        ),
        lambda: train.main(
            [*cartpole_flags("off", "Runner.num_iterations = 0"), "--replay_dir=run"]
        ),
        lambda: evaluate.main(["--checkpoint_dir=run", "--episodes=1", "--json"]),
    ):
        assert read() != 1
        printed = capsys.readouterr()
        assert re.search("Warning: .*run diverged at update 70", printed.err)
    assert json.loads(printed.out)["diverged"] is True


def test_non_finite_weights_are_neither_scored_nor_trained_on(run, capsys):
    spoil_weights(run, 1, 2)
    for main, flags in [
        (evaluate.main, ["--checkpoint_dir=run"]),
        (train.main, [*cartpole_flags("new"), "--init_from=run"]),
    ]:
        assert main(flags) == 1
        printed = capsys.readouterr()
        assert re.search("weights of iteration 2 in .*run are not finite", printed.err)
        assert "by iteration 1" in printed.err
        assert not printed.out
    assert not Path("new/run.json").exists()
    assert evaluate.main(["--checkpoint_dir=run", "--iteration=0", "--episodes=1"]) == 0
    assert "Warning: run diverged" in capsys.readouterr().err
    assert np.isnan(load_agent("run").weights()["head"]["kernel"]).all()
    assert "are not finite" in capsys.readouterr().err


def test_nor_are_dopamines(capsys):
    write_checkpoint(0, jax.tree.map(lambda leaf: leaf * np.float32("inf"), cartpole(2)))
    assert train.main([*cartpole_flags("new"), "--init_from=run"]) == 1
    assert "ckpt.0 are not finite" in capsys.readouterr().err
