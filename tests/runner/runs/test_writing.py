"""No process writes to a folder that has taken the place of the one it locked."""

import errno
import fcntl
import itertools
import os
import pkgutil
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from replay.disk import storage
from replay.errors import UserError
from runner import coherence, evaluate, sweep, train
from runner.run_experiment import create_runner, load_gin_configs
from runner.runs.writing import is_in_use, writing_to
from runner.training.trainer import Trainer
from tests.helpers import cartpole_flags, finish, snapshot, start, train_cartpole, wait_until

STOPS_ITSELF = """
import os, signal, sys

def stop_before_a_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("state.2.safetensors"):
        os.kill(os.getpid(), signal.SIGSTOP)

if "pytest" not in sys.modules:  # A resume in the test's own process imports this too.
    sys.addaudithook(stop_before_a_commit)
"""


def empty(folder, pattern="*"):
    for path in Path(folder).glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


LOSSES = {
    "deleted": shutil.rmtree,
    "moved": lambda folder: Path(folder).rename("moved"),
    "emptied": empty,
}


def entries(folder):
    return snapshot(folder), sorted(Path(folder).rglob("*"))


@pytest.fixture(scope="module")
def new_run(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("new") / "run", "Runner.seed = 1")


@pytest.mark.parametrize(
    ("loss", "moment"),
    [
        ("deleted", "saving"),
        pytest.param("deleted", "playing", marks=pytest.mark.slow),
        pytest.param("moved", "saving", marks=pytest.mark.slow),
        pytest.param("moved", "playing", marks=pytest.mark.slow),
    ],
)
def test_an_old_job_that_is_woken_changes_no_byte_of_the_new_run(loss, moment):
    Path("stopping.py").write_text(STOPS_ITSELF if moment == "saving" else "")
    old = start("train", cartpole_flags("run", "import stopping", "Runner.num_iterations = 500"))
    try:
        if moment == "playing":
            assert wait_until(Path("run/logs/log_0").exists, old)
            old.send_signal(signal.SIGSTOP)
        assert wait_until(lambda: psutil.Process(old.pid).status() == psutil.STATUS_STOPPED, old)
        LOSSES[loss]("run")
        before = entries(train_cartpole("run", "Runner.seed = 1"))
        old.send_signal(signal.SIGCONT)
        status, errors = finish(old)
    finally:
        old.kill()
    assert entries("run") == before
    assert (status, "Traceback" in errors) == (1, False)
    assert "Error: run was replaced by another while this process was working in run" in errors
    if loss == "moved":
        assert not is_in_use(Path("moved"))
        train_cartpole("moved", "Runner.num_iterations = 4")


class Interruption:
    """Runs an action just before the nth system call that opens, makes, renames or deletes."""

    countdown = action = None

    @classmethod
    def hook(cls, event, arguments):
        is_write = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY)
        )
        if cls.countdown is not None and is_write:
            cls.countdown -= 1
            if cls.countdown < 0:
                cls.countdown = None
                cls.action()


@pytest.fixture(scope="module")
def interruption():
    sys.addaudithook(Interruption.hook)
    yield Interruption
    Interruption.countdown = None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "stride"),
    [
        *((loss, 9) for loss in LOSSES),
        *(pytest.param(loss, 1, marks=pytest.mark.slow) for loss in LOSSES),
    ],
)
def test_a_folder_may_be_lost_before_any_system_call(
    loss, stride, new_run, interruption, monkeypatch
):
    old = train_cartpole("old", "Runner.keep_weights_every = 2", "Runner.num_iterations = 1")
    load_gin_configs(old / "config.gin", "Runner.num_iterations = 2")
    runner, resume, seen = create_runner("run"), Trainer.resume_or_start, []

    def replace():
        LOSSES[loss]("run")
        shutil.copytree(new_run, "run", dirs_exist_ok=True)
        seen.append(entries("run"))

    def count_from_here(trainer):
        interruption.countdown, interruption.action = calls, replace
        resume(trainer)

    monkeypatch.setattr(Trainer, "resume_or_start", count_from_here)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for calls in itertools.count(list(LOSSES).index(loss) % stride, stride):
        for folder in ("run", "moved"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(old, "run")
        seen.clear()
        try:
            runner.run_experiment()
        except UserError as error:
            assert "while this process was working in run" in error.message
        interruption.countdown = None
        if not seen:
            break
        assert entries("run") == seen[0], calls
    assert calls > 30


def test_a_run_whose_files_are_deleted_around_its_lock_stops(monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "_between_steps", lambda *_: empty("run", "[!.]*"))
    assert train.main(cartpole_flags("run")) == 1
    assert "run/run.json was deleted or moved" in capsys.readouterr().err
    assert list(Path("run").iterdir()) == [Path("run/.lock")]


@pytest.mark.parametrize(
    ("command", "flag", "midway"),
    [
        (evaluate, "--record=run/steps.npz", "runner.training.recording.Recorder.__call__"),
        (coherence, "--batch_size=8", "runner.analysis.plot.save"),
    ],
)
def test_results_of_an_old_run_stay_out_of_the_new(
    command, flag, midway, new_run, monkeypatch, capsys
):
    shutil.copytree(new_run, "run")
    original = pkgutil.resolve_name(midway)

    def replacing(*arguments, **options):
        if not Path("moved").exists():
            Path("run").rename("moved")
            shutil.copytree(new_run, "run")
        return original(*arguments, **options)

    monkeypatch.setattr(midway, replacing)
    assert command.main(["--checkpoint_dir=run", flag]) == 1
    assert "while this process was working in run" in capsys.readouterr().err
    assert snapshot("run") == snapshot(new_run)


def test_a_sweep_whose_folder_is_replaced_writes_no_error_there_and_starts_no_more(
    monkeypatch, capsys
):
    popen, started = psutil.Popen, []

    def fail_in_another_folder(command, **options):
        started.append(command)
        shutil.rmtree("sweep")
        Path("sweep/CartPole-v1/seed_0").mkdir(parents=True)
        Path("sweep/CartPole-v1/seed_0/train.log").write_text("The new sweep's.")
        return popen(["false"], **options)

    monkeypatch.setattr(psutil, "Popen", fail_in_another_folder)
    assert sweep.main([*cartpole_flags("sweep"), "--seeds=0-2"]) == 1
    assert "Error: sweep was replaced by another" in capsys.readouterr().err
    assert len(started) == 1
    assert snapshot("sweep") == {"CartPole-v1/seed_0/train.log": b"The new sweep's."}


def test_a_second_writer_is_refused_until_the_first_is_done(monkeypatch):
    monkeypatch.setattr("runner.runs.writing._WAIT_SECONDS", 0)
    with writing_to(Path("run")):
        assert is_in_use(Path("run"))
        with pytest.raises(UserError, match="Another process"), writing_to(Path("run")):
            pass
        assert is_in_use(Path("run"))
    assert not is_in_use(Path("run"))


def test_a_file_system_that_cannot_lock_is_refused(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(UserError, match="cannot be locked"), writing_to(Path("run")):
        pass


def test_a_writer_whose_lock_is_replaced_stops():
    with pytest.raises(UserError, match="lock was replaced"), writing_to(Path("run")):
        Path("run/.lock").unlink()
        Path("run/.lock").touch()
        storage.write_text(Path("run/file"), "")
    assert not Path("run/file").exists()
