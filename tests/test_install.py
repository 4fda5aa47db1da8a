"""Installed as a user installs it, away from the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import (
    ROOT,
    assert_same_outcome,
    finish,
    metrics,
    start,
    training_flags,
    wait_until,
)
from tests.runner.test_extensions import EXAMPLES
from tests.runner.training.test_kill import saved_steps


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_the_last_commit_installs_and_trains(version, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-m", "venv", "venv"]).returncode:
        pytest.skip(f"there is no python{version}")
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["venv/bin/pip", "wheel", "--quiet", "--no-deps", target], check=True)
        (target,) = Path().glob("levodopa-*.whl")
    subprocess.run(["venv/bin/pip", "install", "--quiet", target], check=True)

    flags = ["--gin_files=configs/rainbow.gin", "--game=Pong", "--debug"]
    subprocess.run(["venv/bin/python", "-m", "runner.train", *flags], check=True)
    (run,) = Path("runs/debug/rainbow/Pong").iterdir()
    assert metrics(run)[-1]["updates"] > 0
    subprocess.run(["venv/bin/levodopa", "coherence", f"--checkpoint_dir={run}"], check=True)
    assert list(run.glob("coherence/*/diagnostics.png"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_killed_resumed_evaluated_and_analysed(name, installed):
    for path in (ROOT / "examples").glob(f"{name}.*"):
        shutil.copy(path, ".")
    bindings = ["Runner.num_iterations = 2", "Runner.evaluation_steps = 100"]
    assert finish(start("train", training_flags(f"{name}.gin", "unbroken", bindings)))[0] == 0

    flags = training_flags(f"{name}.gin", "killed", bindings)
    process = start("train", [*flags, "--gin_bindings=Runner.save_every_seconds = 0.05"])
    assert wait_until(lambda: saved_steps("killed") > 700, process)
    process.kill()
    finish(process)
    status, errors = finish(start("train", flags))
    assert (status, "Resuming" in errors) == (0, True)
    assert_same_outcome("killed", "unbroken")
    for command in ("evaluate", "coherence"):
        assert finish(start(command, ["--checkpoint_dir=killed"]))[0] == 0
    assert list(Path("killed").glob("coherence/*/diagnostics.png"))
