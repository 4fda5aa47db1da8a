"""What a terminal does to a command: Ctrl-C, a closed pipe, a hang-up."""

import contextlib
import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from absl.logging import PythonHandler

from runner import sweep, train
from runner.output import console
from tests.helpers import cartpole_flags, finish, metrics, start, train_cartpole, wait_until
from tests.runner.training.test_kill import saved_steps

CHATTY = "import gin\n@gin.configurable\ndef chatty(*_): return print('x' * 999) or 0.5\n"


@contextlib.contextmanager
def closed(create_ends):
    """Both streams lead to a pipe or a terminal whose other end has gone."""
    theirs, ours = create_ends()
    os.close(theirs)
    with (
        os.fdopen(os.dup(ours), "w") as stdout,
        os.fdopen(ours, "w") as stderr,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        yield


@pytest.mark.parametrize("create_ends", [os.pipe, pty.openpty])
def test_closed_streams_end_neither_training_nor_a_sweep(create_ends):
    Path("chatty.py").write_text(CHATTY)
    bindings = ["import chatty", "DQNAgent.epsilon_fn = @chatty"]
    with closed(create_ends):
        assert train.main(cartpole_flags("sweep/CartPole-v1/seed_0", *bindings)) == 0
    assert len(metrics("sweep/CartPole-v1/seed_0")) == 3
    with closed(create_ends):
        assert sweep.main(cartpole_flags("sweep", *bindings)) == 0
    assert Path("sweep/sweep.json").exists()


def test_results_that_a_full_disk_loses_are_not_lost_in_silence():
    with (
        pytest.raises(OSError, match="No space"),
        contextlib.redirect_stdout(Path("/dev/full").open("w")),
        console.surviving_closed_streams(),
    ):
        print("a result")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_closing_the_terminal_saves(command):
    theirs, ours = pty.openpty()
    run = "out" if command == "train" else "out/CartPole-v1/seed_0"
    flags = cartpole_flags("out", "Runner.num_iterations = 9999")
    process = subprocess.Popen(
        [sys.executable, "-m", f"runner.{command}", *flags], preexec_fn=lambda: os.login_tty(ours)
    )
    os.close(ours)
    assert wait_until(lambda: saved_steps(run), process)
    os.close(theirs)
    assert process.wait() == 128 + signal.SIGHUP
    assert saved_steps(run) >= metrics(run)[-1]["agent_steps"]
    assert not Path(run, "error.txt").exists()


@pytest.mark.parametrize("command", ["train", "report"])
def test_ctrl_c_during_the_imports_leaves_quietly(command):
    process = start(command, ["--base_dir=run"])

    def is_importing():
        return any("numpy" in part.path for part in psutil.Process(process.pid).memory_maps())

    assert wait_until(is_importing, process)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "")


def test_a_ctrl_c_that_python_would_drop_still_stops_a_command():
    code = (
        "import gc, signal\nfrom runner import startup\nstartup.imports_are_done()\n"
        "gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))\ngc.collect()\n"
    )
    Path("levodopa").write_text(code)
    result = subprocess.run([sys.executable, "levodopa"], capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


def test_importing_the_package_leaves_ctrl_c_alone():
    code = "import runner, signal; assert signal.getsignal(2) is signal.default_int_handler"
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text(code)
    Path("mine/main.py").touch()
    subprocess.run([sys.executable, "-m", "mine.main", "runner.train"], check=True)


def test_one_of_a_thing_is_singular(monkeypatch, capsys):
    monkeypatch.setattr("runner.training.resources.usable_cores", lambda: 1)
    train_cartpole("run", "Runner.successful_score = 0", "Runner.evaluation_episodes = 1")
    errors = capsys.readouterr().err
    assert all(text in errors for text in (" 1 core)", "over 1 episode,", "within 1 iteration."))


def test_logging_that_is_reconfigured_in_a_run_leaves_a_notebooks_stream_open():
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        from_before = PythonHandler()
        with console.surviving_closed_streams(), console.surviving_closed_streams():
            from_within = PythonHandler()
            from_before.close()
        from_within.close()
    assert not stream.closed
