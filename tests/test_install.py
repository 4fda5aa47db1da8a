"""Levodopa, installed as a user installs it, away from the checkout."""

import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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

LAST_COMMIT = f"git+{ROOT.as_uri()}"
# Colab's JAX must stay, as its GPU plugin works with no other. Its flax does not run on that JAX.
COLAB = ["jax==0.11.1", "jaxlib==0.11.1", "flax==0.11.2", "optax==0.2.8", "absl-py==1.4.0"]
COLAB += ["rich==13.9.4", "protobuf==5.29.6", "tensorboard==2.20.0", "psutil==5.9.5"]


def uv(*arguments):
    command = [pytest.importorskip("uv").find_uv_bin(), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(*requirements):
    uv("pip", "install", "--quiet", "--python=venv", *requirements)


def installed_versions():
    listed = json.loads(uv("pip", "list", "--quiet", "--python=venv", "--format=json"))
    return {package["name"]: Version(package["version"]) for package in listed}


@pytest.fixture
def create_venv(monkeypatch):
    """Makes an empty environment `venv`, whose processes get none of the tests' JAX settings."""
    for name in list(os.environ):
        if name.startswith(("JAX_", "XLA_FLAGS", "PYTHONPATH")):
            monkeypatch.delenv(name)

    def create(version):
        python = shutil.which(f"python{version}")
        if not python or subprocess.run([python, "--version"]).returncode:
            pytest.skip(f"there is no python{version}")
        uv("venv", "--quiet", f"--python={python}", "venv")

    return create


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("last_commit")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    uv("build", "--quiet", "--wheel", folder)
    (built,) = folder.glob("dist/levodopa-*.whl")
    return built


def train_pong_in_chunks():
    """Returns the run. With the replay on the device, its chunks hold the updates too."""
    flags = ["--gin_files=configs/rainbow.gin", "--game=Pong", "--debug"]
    flags += ["--gin_bindings=Runner.replay_location = 'device'"]
    flags += ["--gin_bindings=ReplayBuffer.replay_capacity = 5_000"]
    subprocess.run(["venv/bin/python", "-m", "runner.train", *flags], check=True)
    (run,) = Path("runs/debug/rainbow/Pong").iterdir()
    last = metrics(run)[-1]
    assert last["chunk_seconds"] > 0
    assert last["emulator_seconds"] < last["chunk_seconds"]
    assert last["updates"] > 0
    assert last["loss"] > 0
    return run


def analyse(run):
    subprocess.run(["venv/bin/levodopa", "coherence", f"--checkpoint_dir={run}"], check=True)
    assert list(run.glob("coherence/*/diagnostics.png"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "source"), [("3.11", "git"), ("3.12", "wheel"), ("3.13", "wheel")]
)
def test_the_last_commit_installs_and_trains(version, source, create_venv, wheel):
    create_venv(version)
    install(wheel if source == "wheel" else LAST_COMMIT)
    analyse(train_pong_in_chunks())


@pytest.mark.slow
def test_the_lowest_versions_that_setup_accepts_train_pong_in_chunks(create_venv, wheel):
    create_venv("3.11")
    (package,) = importlib.metadata.distributions(path=[str(wheel)])
    lowest = {}
    for requirement in map(Requirement, package.requires):
        if not requirement.marker:  # Those of the extras have one.
            (bound,) = (each for each in requirement.specifier if each.operator == ">=")
            lowest[requirement.name.lower()] = Version(bound.version)
    install(wheel, *(f"{name}=={version}" for name, version in lowest.items()))
    assert "jax" in lowest
    assert lowest.items() <= installed_versions().items()
    run = train_pong_in_chunks()
    analyse(run)
    subprocess.run(["venv/bin/levodopa", "report", run, "--out=report"], check=True)
    assert Path("report/report.html").exists()


@pytest.mark.slow
def test_an_install_over_colabs_packages_keeps_its_jax_and_trains_pong_in_chunks(
    create_venv, wheel
):
    create_venv("3.12")
    install(*COLAB)
    before = installed_versions()
    install(f"{wheel}[colab]")
    after = installed_versions()
    for name in ("jax", "jaxlib", "numpy", "protobuf"):
        assert after[name] == before[name]
    train_pong_in_chunks()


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
