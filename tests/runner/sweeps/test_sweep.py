import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import submitit

from replay.errors import UserError
from runner import cli, sweep, train
from runner.envs.game_names import find_game
from runner.run_experiment import Runner
from runner.runs import divergence
from runner.runs.run_directory import RunDirectory
from runner.runs.writing import is_in_use
from runner.sweeps import grid, manifest, planning, slurm
from runner.sweeps.job import Job
from tests.helpers import (
    assert_same_outcome,
    cartpole_flags,
    finish,
    metrics,
    snapshot,
    start,
    train_cartpole,
    wait_until,
)
from tests.runner.training.test_kill import saved_steps

AWKWARD = "a b'\"$(touch hacked)<script>"
ROW = {"iteration": 0, "eval_steps_per_second": None, "train_average_return": 1.0}


def states(capsys, base_dir="sweep"):
    capsys.readouterr()
    assert sweep.main(["--status", f"--base_dir={base_dir}"]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [[1], [0, 1]])
def test_a_sweep_that_is_killed_ends_as_the_runs_done_singly(seeds, capsys):
    games = ["CartPole-v1", "Acrobot-v1"][: len(seeds)]
    flags = [*cartpole_flags("sweep", "Runner.save_every_seconds = 0"), "--jobs=2"]
    flags += [f"--games={','.join(games)}", f"--seeds={','.join(map(str, seeds))}"]
    flags += ["--grid=DQNAgent.gamma=[0.5, 0.9]"]
    process = start("sweep", flags, start_new_session=True)
    midway = Path(f"sweep/DQNAgent.gamma=0.9/{games[0]}/seed_1")
    assert wait_until(lambda: time.sleep(0.02) or saved_steps(midway) > 120, process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    while is_in_use(midway):  # The sweep's own end does not wait for its runs'.
        time.sleep(0.01)
    assert "stopped" in states(capsys)

    assert sweep.main(flags) == 0
    assert "Resuming" in "".join(log.read_text() for log in midway.parent.glob("*/train.log"))
    assert states(capsys).endswith(f"\n{2 * len(seeds) ** 2} done\n")
    for run in Path("sweep").glob("*/*/seed_*"):
        _, setting, game, seed = run.parts
        single = [*cartpole_flags(f"single/{run}", setting), f"--game={game}", f"--seed={seed[5:]}"]
        assert train.main(single) == 0
        assert_same_outcome(run, f"single/{run}")

    before = snapshot("sweep")
    assert sweep.main(flags) == 0
    assert snapshot("sweep") == before


@pytest.mark.slow
def test_ctrl_c_saves_the_runs_that_are_going_and_starts_no_more(capsys):
    flags = cartpole_flags("sweep", "Runner.num_iterations = 9999")
    process = start("sweep", [*flags, "--seeds=0-2", "--seeds_per_job=1"], start_new_session=True)
    assert wait_until(lambda: saved_steps("sweep/CartPole-v1/seed_0"), process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process)[0] == 130
    assert "saved at step" in Path("sweep/CartPole-v1/seed_0/train.log").read_text()
    assert states(capsys).endswith("1 stopped, 2 not started\n")


@pytest.mark.slow
def test_one_failure_stops_no_other_and_its_error_is_shown(capsys):
    Path("fragile.py").write_text(
        "import gin\n@gin.configurable\ndef schedule(*_, name=''):\n"
        "    if name: raise RuntimeError(f'[bold]{name}')\n    return 1.0\n"
    )
    bindings = ["import fragile", "DQNAgent.epsilon_fn = @schedule", "Runner.num_iterations = 1"]
    values = f"--grid=schedule.name=[{'../' + AWKWARD!r}, '']"
    assert sweep.main([*cartpole_flags("sweep", *bindings), values, "--jobs=2"]) == 1
    shown = states(capsys)
    assert f"RuntimeError: [bold]../{AWKWARD}" in shown
    assert "1 failed" in shown
    assert "1 done" in shown
    assert len(list(Path("sweep").glob("schedule.name=*/CartPole-v1/seed_0/run.json"))) == 2
    assert {path.name for path in Path().iterdir()} <= {"sweep", "fragile.py", "__pycache__"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=DQNAgent.gamma=[0.5, 2]"], "With DQNAgent.gamma = 2: DQNAgent.gamma is 2"),
        (["--games=CartPole-v1,Acrobt-v1"], "Did you mean Acrobot-v1?"),
        (["--grid=DQNAgent.gamma=0.5"], "must be like"),
        (["--grid=DQNAgent.gamma=[]"], "must be like"),
        (["--grid=Runner.seed=[1, 2]"], "with --seeds"),
        (["--grid=A=[1]", "--grid=A=[2]"], "Make them one list"),
        (["--grid=RainbowAgent.gamma=[0.5, 0.9]"], "No run reads RainbowAgent.gamma"),
        (["--seeds=3-1"], "must be like 0,1,2"),
        (["--seeds=0-999999999999"], "the limit is 50,000"),
        ([f"--grid=X{n}=[0, 1]" for n in range(60)], "the limit is 50,000"),
        (["--slurm_gpus=1"], "needs --slurm"),
        (["--slurm", "--dry_run", "--slurm_time=soon"], "must be like 90"),
        (["--slurm", "--dry_run", "--slurm_partition=a\nrm x"], "cannot go in a batch script"),
        (["--slurm", "--dry_run", "--base_dir=100%j"], "as a pattern"),
        (["--slurm", "--dry_run", "--slurm_mem=lots"], "must be like 32, 32G"),
        (["--slurm", "--dry_run", "--slurm_mem=0"], "must be like 32, 32G"),
        (["--slurm", "--dry_run", "--slurm_gpus=a100"], "must be like 1 or a100:1"),
        (["--slurm", "--dry_run", "--slurm_cpus=4c"], "flag --slurm_cpus=4c"),
        (["--status"], "holds no sweep"),
    ],
)
def test_a_mistake_is_found_before_any_run_starts(flags, message, capsys):
    assert sweep.main([*cartpole_flags("sweep"), *flags]) == 1
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_games_seeds_and_times_as_people_write_them():
    assert [len(grid.games(name)) for name in ("atari57", "Atari100k", "atari5")] == [57, 26, 5]
    assert all(find_game(game) == game for game in grid.GAME_SETS["atari57"])
    assert set(grid.games("atari100k,atari5")) < set(grid.games("atari57"))
    assert grid.games("pong, Pong,ms_pacman,") == ["Pong", "MsPacman"]
    assert grid.games("ALE/Pong-v5") == ["ALE/Pong-v5"]  # Planning checks its protocol.
    assert cli.seeds("0-2, 7,1") == [0, 1, 2, 7]
    times = ["90", "90:30", "12:00:00", "2-00", "1-01:30", "0-00:05:00"]
    assert list(map(slurm.minutes, times)) == [90, 91, 720, 2880, 1530, 5]


def test_memory_and_gpus_as_people_write_them(capsys):
    sizes = ["32", "32G", "32gb", "32 GiB", "500M", "1.5G", "1T"]
    assert list(map(slurm.memory, sizes)) == ["32G"] * 4 + ["500M", "1536M", "1T"]
    flags = ["--slurm", "--dry_run", "--slurm_mem=32G", "--slurm_gpus=a100:2"]
    assert sweep.main([*cartpole_flags("sweep"), *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"#SBATCH --mem=32G", "#SBATCH --gpus-per-node=a100:2"} <= set(lines)


def test_a_run_that_diverged_is_shown_so_and_not_started_again(monkeypatch, capsys):
    monkeypatch.setattr(psutil, "Popen", lambda *_, **__: pytest.fail("It was started."))
    run = RunDirectory(train_cartpole("sweep/CartPole-v1/seed_0", "Runner.num_iterations = 1"))
    divergence.record(run, agent_steps=120, update=21)
    assert sweep.main(cartpole_flags("sweep")) == 1
    errors = capsys.readouterr().err
    assert "0 of 1 run to be started" in errors
    assert "1 diverged, and will not be started again." in errors
    shown = states(capsys)
    assert "diverged at update 21" in shown
    assert shown.endswith("\n1 diverged\n")


def test_a_jobs_errors_come_from_its_seeds_and_not_from_its_log(monkeypatch):
    def run_in_this_process(command, stdout, **_):
        stdout.write(b"Seed 1: It has stopped: a lie\nSeed 0: Results are in here\n")
        return mock.Mock(wait=lambda: train.main(command[3:]))

    def train_or_fail(runner, *_):
        if Path(runner.base_dir).name == "seed_0":
            raise UserError(f"{Path(runner.base_dir).resolve()} has its own error.")
        Path(runner.base_dir, "metrics.jsonl").write_text(json.dumps(ROW) + "\n")

    monkeypatch.setattr(Runner, "train", train_or_fail)
    flags = cartpole_flags("", "Runner.num_iterations = 1")
    del flags[1]
    runs = [manifest.PlannedRun(f"seed_{n}", [*flags, f"--seed={n}"], 1, None) for n in (0, 1)]
    monkeypatch.setattr(psutil, "Popen", run_in_this_process)
    assert Job(Path("sweep"), *runs).train()
    assert [path.read_text() for path in Path("sweep").glob("*/error.txt")] == [
        "seed_0 has its own error.\n"
    ]


def test_a_job_that_is_killed_fails_only_its_unfinished_seeds(monkeypatch):
    monkeypatch.setattr(psutil, "Popen", lambda *_, **__: mock.Mock(wait=lambda: -9))
    Path("seed_1").mkdir()
    Path("seed_1/metrics.jsonl").write_text(json.dumps(ROW) + "\n")
    Job(
        Path(), *(manifest.PlannedRun(f"seed_{n}", [f"--seed={n}"], 1, None) for n in (0, 1))
    ).train()
    assert Path("seed_0/error.txt").read_text().startswith("Killed by SIGKILL.")
    assert not Path("seed_1/error.txt").exists()


def test_a_run_with_several_tasks_is_done_only_when_each_has_its_score():
    run = manifest.PlannedRun("run", [], 9, {"a": 1, "b": 5}, tasks={"a": "A", "b": "B"})
    manifest.add(Path(), [run])
    rows = [ROW | {"task": task, "train_average_return": 5} for task in "AAB"]
    assert [manifest.read(Path())["run"].is_done(rows[:n]) for n in (2, 3)] == [False, True]


def test_the_manifest_holds_no_absolute_path_and_still_finds_a_forks_parent(tmp_path):
    flags = [f"--gin_files={tmp_path}/a.gin", f"--fork_from={tmp_path}/parents/Pong", "--seed=3"]
    manifest.add(Path("sweep"), [manifest.PlannedRun("a/Pong/seed_3", flags, 1, None)])
    manifest.add(Path("sweep"), [])
    assert tmp_path.name not in Path("sweep/sweep.json").read_text()
    (run,) = manifest.read(Path("sweep")).values()
    assert run.parent(Path("sweep")) == tmp_path.resolve() / "parents/Pong/seed_3"


@pytest.mark.parametrize("name", ["metrics.jsonl", "error.txt"])
def test_the_status_names_a_file_that_cannot_be_read(name, capsys):
    manifest.add(Path("sweep"), [manifest.PlannedRun("run", [], 3, None)])
    Path("sweep/run", name).mkdir(parents=True)
    assert f"sweep/run/{name} cannot be read" in states(capsys)


def test_values_that_look_alike_get_folders_of_their_own():
    (choices,) = grid.axes(["a.b=['x y', 'x/y', 'x_y', 1, '1', @Net, 'Net', (1, 2), -1e-05]"])
    assert len({choice.folder.lower() for choice in choices}) == 9
    assert (choices[5].binding, choices[8].folder) == ("a.b = @Net", "a.b=-1e-05")


def test_the_batch_script_says_what_was_asked_and_keeps_names_as_text(capsys):
    flags = ["--slurm", "--dry_run", "--seeds=0-9", "--jobs=3", "--slurm_time=1-12"]
    flags += ["--seeds_per_job=1"]
    flags += ["--slurm_gpus=1", "--slurm_mem=12", f"--slurm_partition={AWKWARD}"]
    assert sweep.main([*cartpole_flags(AWKWARD), *flags, "--slurm_option=account=lab"]) == 0
    assert list(Path().iterdir()) == []
    script = capsys.readouterr().out
    folder = Path(AWKWARD, "slurm").resolve()
    assert {shlex.split(line[8:])[0] for line in script.splitlines() if "#SBATCH" in line} >= {
        *("--array=0-9%3", "--time=2160", "--gpus-per-node=1", "--mem=12G", "--cpus-per-task=4"),
        *(f"--partition={AWKWARD}", "--account=lab", "--signal=USR2@120", "--requeue"),
        f"--output={folder}/%A_%a_0_log.out",
    }
    echoed = subprocess.check_output(["bash", "-c", f'srun() {{ printf "%s\\n" "$@"; }}\n{script}'])
    assert echoed.decode().splitlines()[-5:] == [
        *(sys.executable, "-u", "-m", "submitit.core._submit", str(folder))
    ]
    assert list(Path().iterdir()) == []


def test_a_second_submission_leaves_out_the_jobs_that_slurm_still_has(capsys, monkeypatch):
    """Slurm's commands are stand-ins, which answer in the form that its manual gives."""
    answers = {
        "srun": "true",
        "sbatch": 'echo "$1" >> submitted; echo Submitted batch job $((6 + $(wc -l < submitted)))',
        "squeue": "printf '5\\n7_1\\n7_2\\n'",
        "sacct": "printf 'JobID|State|NodeList\\n7_0|PREEMPTED|\\n7_[1-2%%3]|PENDING|\\n'",
    }
    Path("bin").mkdir()
    for name, answer in answers.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{answer}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    flags = [*cartpole_flags("sweep"), "--slurm", "--seeds=0-2", "--seeds_per_job=1"]
    assert sweep.main([*flags, "--dry_run"]) == 0
    shown = capsys.readouterr().out
    assert sweep.main(flags) == 0
    assert Path("sweep/slurm/7_submission.sh").read_text() + "\n" == shown
    assert "Job 7_0 ended as PREEMPTED" in states(capsys)
    assert states(capsys).endswith("1 failed, 2 queued\n")
    assert sweep.main(flags) == 0
    jobs = [run["slurm_job"] for run in json.loads(Path("sweep/sweep.json").read_text())["runs"]]
    assert jobs == ["8", "7_1", "7_2"]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["preemption", "timeout"])
def test_a_job_saves_is_requeued_and_ends_as_an_unbroken_one(event):
    bindings = [
        flag.split("=", 1)[1]
        for flag in cartpole_flags("", "Runner.training_steps = 400")
        if "bindings" in flag
    ]
    if event == "timeout":  # It must outlast the warning, which comes after 30 s.
        Path("slow.py").write_text(
            "import gin, time\n@gin.configurable\ndef slow(*_): return time.sleep(0.03) or 0.5\n"
        )
        bindings += ["import slow", "DQNAgent.epsilon_fn = @slow"]
    root = Path("my sweep")
    ((run, _),) = planning.of_games(root, [Path("dqn_cartpole.gin")], bindings, [None], [0], [])
    manifest.add(root, [run])
    executor = submitit.LocalExecutor(root / "slurm", max_num_timeout=5)
    executor.update_parameters(timeout_min=1 if event == "timeout" else 9, signal_delay_s=30)
    ((submitted,),) = slurm.submit(executor, root, [[run]])
    controller, folder = psutil.Process(int(submitted.slurm_job)), root / run.folder
    if event == "preemption":  # Slurm signals every process of the job.
        while not (folder / "metrics.jsonl").exists() or not metrics(folder):
            assert controller.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.002)
        processes = controller.children(recursive=True)
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGUSR2):
            for process in processes:
                process.send_signal(number)
    controller.wait(600)

    log = (folder / "train.log").read_text()
    assert "saved at step" in log
    assert "Resuming in iteration" in log
    assert "Requeued job" in next(root.glob("slurm/*_log.out")).read_text()
    assert_same_outcome(folder, train_cartpole("unbroken", *bindings))
