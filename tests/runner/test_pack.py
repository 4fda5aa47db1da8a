"""Several seeds in one process."""

import os
import signal
from pathlib import Path
from unittest import mock

import jax
import pytest

from replay.errors import SettingError
from runner import sweep, train
from runner.pack import Pack
from runner.run_experiment import create_runner, load_gin_configs
from runner.sweeps import hardware, local, packs
from runner.sweeps.job import Job, environment_for
from runner.sweeps.manifest import PlannedRun
from runner.training.resources import Needs
from runner.training.start import replay_location
from runner.training.trainer import Trainer
from tests.helpers import (
    TINY_CARTPOLE,
    assert_same_outcome,
    cartpole_flags,
    metrics,
    outcome,
    train_cartpole,
)

GB = 2**30


def test_a_seed_is_as_it_is_alone_whatever_fills_its_pack_and_wherever_that_was_stopped(capsys):
    between_steps = Trainer._between_steps

    def signalling(trainer, signals):
        if trainer._agent.training_steps >= 150 and not signals.received:
            os.kill(os.getpid(), signal.SIGTERM)
        between_steps(trainer, signals)

    with mock.patch.object(Trainer, "_between_steps", signalling), pytest.raises(SystemExit):
        train.main([*cartpole_flags("pack", "Runner.num_iterations = 99"), "--seeds=1,3,7"])
    assert capsys.readouterr().err.count("SIGTERM: saved at step") == 3
    length = max(len(metrics(f"pack/seed_{seed}")) for seed in (1, 3, 7)) + 1
    longer = f"Runner.num_iterations = {length}"
    assert train.main([*cartpole_flags("pack/seed_7", longer), "--seed=7"]) == 0
    assert train.main([*cartpole_flags("pack", longer), "--seeds=3,1"]) == 0
    for seed in (3, 7):
        alone = train_cartpole(f"alone_{seed}", longer, f"Runner.seed = {seed}")
        assert_same_outcome(f"pack/seed_{seed}", alone)
    assert outcome("pack/seed_1")[1] != outcome("pack/seed_3")[1]


def test_the_seeds_trace_one_program_and_one_that_diverges_ends_alone(capsys):
    spoiling = ["import tests.parts", "Runner.interventions = [@SeedSpoiler()]"]
    spoiling += ["SeedSpoiler.period = 60", "SeedSpoiler.chance = 0.5"]
    traced = []
    scan = jax.lax.scan
    with mock.patch("jax.lax.scan", lambda *args, **kw: traced.append(1) or scan(*args, **kw)):
        assert train.main([*cartpole_flags("pack", *spoiling), "--seeds=0-3"]) == 1
    assert len(traced) == 1
    diverged = {path.parent for path in Path("pack").glob("*/diverged.json")}
    assert 0 < len(diverged) < 4
    assert f"{len(diverged)} of 4 seeds did not finish" in capsys.readouterr().err
    assert [len(metrics(run)) for run in set(Path("pack").iterdir()) - diverged] == [3] * (
        4 - len(diverged)
    )


def test_a_dry_run_counts_every_seed_and_a_pack_too_large_is_told_what_fits(capsys, monkeypatch):
    flags = [*cartpole_flags("pack", "ReplayBuffer.replay_capacity = 1_000_000"), "--dry_run"]
    sizes = []
    for seeds in ("0", "0-1"):
        assert train.main([*flags, f"--seeds={seeds}"]) == 0
        sizes.append(int(capsys.readouterr().out.split("Expected memory: ")[1].split()[0]) - 700)
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=1)
    monkeypatch.setattr(replay_location, "limits", lambda: (700e6 + 3.5e6 * sizes[0], 0))
    assert train.main([*flags, "--seeds=0-9"]) == 1
    assert "and 3 would" in capsys.readouterr().err
    assert train.main([*flags, "--seeds=0-1", "--seed=1"]) == 1
    assert list(Path().iterdir()) == []


def test_every_seed_records_what_only_the_first_has_traced():
    bindings = [*TINY_CARTPOLE, "import tests.parts", "DQNAgent.network = @ScaledNetwork"]
    bindings += ["Runner.create_environment_fn = @wrapped_environment", "scaled.scale = 2.0"]
    load_gin_configs("dqn_cartpole.gin", bindings)
    first, second = (runner.config.values for runner in Pack("pack", [0, 1]).runners)
    assert second == first | {"Runner.seed": "1"}
    assert second["create_gym_environment.environment_name"] == "'CartPole-v1'"


def test_runs_with_other_settings_share_no_pack():
    def create(folder, seed):
        bindings = [f"Runner.seed = {seed}", f"DQNAgent.gamma = 0.{seed}"]
        load_gin_configs("dqn_cartpole.gin", [*TINY_CARTPOLE, *bindings])
        return create_runner(folder)

    with pytest.raises(SettingError, match=r"DQNAgent.gamma: 0.5 and 0.9"):
        Pack("pack", [5, 9], create)

    def create_but_the_first(folder, seed):
        load_gin_configs("dqn_cartpole.gin", [*TINY_CARTPOLE, f"MLPNetwork.hidden_units = {seed}"])
        runner = create_runner(folder)
        if seed == 5:
            raise SettingError("Its folder is damaged.")
        return runner

    (runner,) = Pack("pack", [5, 9], create_but_the_first).runners
    assert runner.agent.weights()["dense_0"]["bias"].shape == (9,)


def planned(setting, seed):
    return PlannedRun(f"{setting}/seed_{seed}", [f"--game={setting}", f"--seed={seed}"], 1, None)


def test_a_sweep_packs_each_settings_seeds_evenly():
    runs = [planned(game, seed) for seed in range(5) for game in "ab"]
    jobs = packs.group(runs, {run.folder: 4 if run.folder < "b" else 5 for run in runs}, Path())
    assert list(map(packs.flags, jobs)) == [
        ["--game=a", "--seeds=0,1"],
        ["--game=b", "--seeds=0,1,2,3,4"],
        ["--game=a", "--seeds=2,3,4"],
    ]


def test_a_sweep_packs_its_seeds_into_as_many_jobs_as_may_run(capsys):
    flags = [*cartpole_flags("sweep"), "--seeds=0-5", "--dry_run"]
    assert sweep.main([*flags, "--jobs=2"]) == 0
    assert "6 of 6 runs to be started by 2 jobs" in capsys.readouterr().err


def test_jobs_are_spread_over_the_visible_cards_and_no_more_than_fit(monkeypatch):
    cards = [mock.Mock(memory_stats=lambda n=n: {"bytes_limit": n * GB}) for n in (30, 20)]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab12")
    machine = hardware.this_machine()._replace(memory=1e12)
    assert machine.slots(3, 7 * GB) == ["5", "GPU-ab12", "5"]
    assert machine.slots(9, 7 * GB) == ["5", "GPU-ab12"] * 2
    assert machine.slots(9, 14 * GB) == ["5", "GPU-ab12"]
    needs = Needs(memory=1e9, disk=0, device=7 * GB)
    assert [machine.memory_per_job(jobs).seeds(needs) for jobs in (2, 4)] == [2, 1]
    assert hardware.on_slurm("2G", has_gpu=False).seeds(needs) == 4

    started = []
    monkeypatch.setattr(
        Job, "train", lambda _, *card, **n: started.append(environment_for(*card, **n))
    )
    local.run(Path("sweep"), [[planned("a", seed)] for seed in range(3)], ["5", "6", "5"])
    found = [(e["CUDA_VISIBLE_DEVICES"], e.get("XLA_CLIENT_MEM_FRACTION")) for e in started]
    assert set(found) == {("5", "0.3750"), ("6", None)}


@pytest.mark.slow
def test_in_a_sweeps_pack_only_the_seed_that_failed_has_an_error():
    spoiling = ["import tests.parts", "Runner.interventions = [@SeedSpoiler()]"]
    spoiling += ["SeedSpoiler.period = 60", "SeedSpoiler.chance = 0.5"]
    assert sweep.main([*cartpole_flags("sweep", *spoiling), "--seeds=0-3"]) == 1
    failed, diverged = (
        {path.parent for path in Path("sweep").rglob(name)}
        for name in ("error.txt", "diverged.json")
    )
    assert failed == diverged
    assert 0 < len(failed) < 4
    assert "whose log is ../seed_0" in Path("sweep/CartPole-v1/seed_1/train.log").read_text()
