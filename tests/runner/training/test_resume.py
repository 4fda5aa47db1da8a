"""Stops and faults, in this process. test_kill.py does the same to real processes."""

import errno
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest

from runner import train
from runner.run_experiment import create_runner, load_agent, load_gin_configs
from runner.training import resources
from runner.training.signals import StopSignals
from tests.helpers import (
    TINY_CARTPOLE,
    assert_same_outcome,
    cartpole_flags,
    flip_a_bit,
    metrics,
    slow_except,
    snapshot,
    train_cartpole,
)
from tests.parts import Signaller

SIGNALLING = ["import tests.parts", "Runner.create_environment_fn = @signalling_cartpole"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("reference") / "run")


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("two") / "run", "Runner.num_iterations = 2")


@pytest.fixture
def two_iterations(trained_once):
    return shutil.copytree(trained_once, Path("run"))


def stop_after(runner, steps, number=signal.SIGTERM):
    """Returns how the run was stopped, or None if it finished first."""
    defer = StopSignals.defer

    def count_from_here(signals):  # And not during the replay of the saved games.
        defer(signals)
        Signaller.countdown, Signaller.number = steps, number

    try:
        with mock.patch.object(StopSignals, "defer", count_from_here):
            runner.run_experiment()
    except (SystemExit, KeyboardInterrupt) as stop:
        return stop
    finally:
        Signaller.countdown = None
    return None


@pytest.mark.parametrize(
    ("agent", "num_envs", "location"),
    [
        ("rainbow", 3, "host"),
        *slow_except([("dqn", 1, "host"), ("rainbow", 1, "host"), ("rainbow", 3, "device")]),
    ],
)
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(agent, num_envs, location):
    wrapping = ["ReplayBuffer.replay_capacity = 90", "Runner.max_steps_per_episode = 12"]
    wrapping.append(f"Runner.replay_location = '{location}'")
    unbroken = train_cartpole(
        "unbroken", *SIGNALLING, *wrapping, f"Runner.num_envs = {num_envs}", agent=agent
    )
    load_gin_configs(unbroken / "config.gin")
    runner, rng, stops = create_runner("run"), np.random.default_rng(0), 0
    while stop_after(runner, int(rng.integers(1, 60))):
        stops += 1
    assert stops >= 4
    assert_same_outcome("run", unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_each_signal_saves_and_says_how_to_go_on(number, capsys):
    load_gin_configs("dqn_cartpole.gin", TINY_CARTPOLE + SIGNALLING)
    runner, handler = create_runner("run"), signal.getsignal(number)
    stop = stop_after(runner, 37, number)
    assert (
        isinstance(stop, KeyboardInterrupt)
        if number == signal.SIGINT
        else stop.code == 128 + number
    )
    assert "saved at step 37 in run. Run the same command to go on." in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    runner.run_experiment()
    assert "Resuming in iteration 0, at step 37." in capsys.readouterr().err


def test_under_nohup_a_hang_up_is_ignored():
    load_gin_configs("dqn_cartpole.gin", TINY_CARTPOLE + SIGNALLING)
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert stop_after(create_runner("run"), 37, signal.SIGHUP) is None
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_a_resume_writes_spoilt_metrics_again_or_names_them(two_iterations, reference, capsys):
    path = two_iterations / "metrics.jsonl"
    path.unlink()
    path.mkdir()
    assert train.main(cartpole_flags("run")) == 1
    assert "Cannot write to run/metrics.jsonl: Is a directory." in capsys.readouterr().err
    path.rmdir()
    path.write_bytes(b"\xff\x00 no JSON\n")
    path.chmod(0)
    assert_same_outcome(train_cartpole("run"), reference)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/state.2.safetensors"])
def test_a_file_that_cannot_be_read_is_named(two_iterations, name, capsys):
    (two_iterations / name).unlink()
    (two_iterations / name).mkdir()
    assert train.main(cartpole_flags("run")) == 1
    assert f"run/{name} cannot be read: Is a directory." in capsys.readouterr().err


def test_timed_saves_happen_within_an_iteration_and_change_nothing(reference):
    run = train_cartpole("run", "Runner.save_every_seconds = 0.005")
    assert min(int(path.name.split(".")[1]) for path in run.glob("checkpoints/state.*")) > 4
    assert_same_outcome(run, reference)


def test_an_environment_that_cannot_be_replayed_is_restarted_with_a_warning(capsys):
    load_gin_configs(
        "dqn_cartpole.gin", [*TINY_CARTPOLE, *SIGNALLING, "signalling_cartpole.noisy = True"]
    )
    assert stop_after(create_runner("run"), 50)
    create_runner("run").run_experiment()
    assert "did not repeat their saved games" in capsys.readouterr().err
    assert len(metrics("run")) == 3


def test_other_hardware_is_mentioned(two_iterations, monkeypatch, capsys):
    machine = resources.describe_machine() | {"device": "gpu (large)"}
    monkeypatch.setattr(resources, "describe_machine", lambda: machine)
    train_cartpole("run")
    assert "may differ from an unbroken one: device cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(b"")], ids=["bit", "empty"]
)
@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/state.2.safetensors",
        "checkpoints/journal.0.jsonl",
        "replay/segment.1.safetensors",
    ],
)
def test_a_damaged_save_is_named_and_the_one_before_is_used(
    two_iterations, reference, name, damage, capsys
):
    damage(two_iterations / name)
    train_cartpole("run")
    errors = capsys.readouterr().err
    assert f"{name} is damaged" in errors
    assert "Resuming in iteration 1" in errors
    assert_same_outcome("run", reference)


@pytest.mark.parametrize(
    "lost", ["replay/segment.0.safetensors", "checkpoints/state.*", "checkpoints/*", "[cr]*/*"]
)
def test_a_run_never_quietly_starts_again(two_iterations, lost, capsys):
    for path in two_iterations.glob(lost):
        path.unlink()
    if lost == "[cr]*/*":
        (two_iterations / "replay").rmdir()
    before = snapshot("run")
    assert train.main(cartpole_flags("run", "Runner.num_iterations = 2")) == 1
    assert "no whole save" in capsys.readouterr().err
    assert snapshot("run") == before


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_leaves_the_last_save_whole(
    two_iterations, reference, monkeypatch, capsys
):
    load_gin_configs(reference / "config.gin")
    runner, sync, failures = create_runner("copy"), os.fsync, 0

    def sync_until_full(descriptor):
        if not next(room, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    for writes in range(100):
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree(two_iterations, "copy")
        room = iter([True] * writes)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync_until_full)
            try:
                runner.run_experiment()
                break
            except Exception as error:
                assert "No space left on device. What was saved before is whole." in str(error)
                failures += 1
        runner.run_experiment()
        assert_same_outcome("copy", reference)
    assert 10 < failures < 100
    assert "Warning" not in capsys.readouterr().err


def test_changed_settings_are_refused_with_the_difference(two_iterations, capsys):
    before = snapshot("run")
    assert train.main([*cartpole_flags("run", "DQNAgent.gamma = 0.5"), "--seed=1"]) == 1
    errors = capsys.readouterr().err
    assert "DQNAgent.gamma: was 0.99, is now 0.5\n  Runner.seed: was 0, is now 1\n" in errors
    assert snapshot("run") == before


def test_harmless_changes_and_the_runs_own_config_resume(two_iterations, reference):
    harmless = [
        "Runner.num_iterations = 3",
        "Runner.keep_replay = True",
        "ReplayBuffer.replay_capacity = 5e4",
    ]
    assert (
        train.main(["--gin_files=run/config.gin", *(f"--gin_bindings={b}" for b in harmless)]) == 0
    )
    assert_same_outcome("run", reference)


def test_a_second_process_is_refused(two_iterations, capsys):
    with filelock.FileLock("run/.lock"):
        before = snapshot("run")
        assert train.main(cartpole_flags("run")) == 1
        assert snapshot("run") == before
    assert "Another process is working in run" in capsys.readouterr().err


def test_other_peoples_files_are_not_written_over(capsys):
    Path("theirs/logs").mkdir(parents=True)
    Path("a_file").touch()
    assert train.main(cartpole_flags("theirs")) == train.main(cartpole_flags("a_file")) == 1
    errors = capsys.readouterr().err
    assert "theirs has logs but no run.json" in errors
    assert "Cannot write to a_file" in errors


def test_a_run_can_be_told_to_go_on_without_a_damaged_old_segment(two_iterations, capsys):
    flip_a_bit(two_iterations / "replay/segment.0.safetensors")
    assert train.main(cartpole_flags("run")) == 1
    assert "Runner.skip_damaged_replay" in capsys.readouterr().err
    train_cartpole("run", "Runner.skip_damaged_replay = True")
    assert "segment.0.safetensors is damaged" in capsys.readouterr().err
    train_cartpole("run", "Runner.num_iterations = 4")
    assert "Warning" not in capsys.readouterr().err
    assert np.isfinite([row["loss"] for row in metrics("run")]).tolist() == [True] * 4


def test_a_runner_keeps_its_own_bindings_and_can_start_again(reference):
    load_gin_configs(reference / "config.gin")
    runner = create_runner("run")
    load_gin_configs("dqn_cartpole.gin", "create_gym_environment.environment_name = 'Acrobot-v1'")
    for _ in range(2):
        shutil.rmtree("run", ignore_errors=True)
        runner.run_experiment()
        assert_same_outcome("run", reference)


def test_saving_an_agent_into_its_run_leaves_the_run_whole(two_iterations, reference):
    load_agent("run").save("run")
    assert_same_outcome(train_cartpole("run"), reference)
