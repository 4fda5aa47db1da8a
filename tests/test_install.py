"""Installed as a user installs it, away from the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, metrics


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_the_last_commit_installs_and_trains(version, source):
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
