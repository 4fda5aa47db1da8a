"""The seeds of a pack as one `vmap`."""

import concurrent.futures
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from agents.backend.seed_batch import Call, SeedBatch
from agents.core.chunks import Player
from runner import train
from runner.compat import logs
from runner.pack import Pack
from runner.run_experiment import load_gin_configs
from runner.runs.run_directory import RunDirectory
from runner.sweeps import packs
from runner.sweeps.manifest import PlannedRun
from runner.training.start import batching
from tests.helpers import (
    TINY_CARTPOLE,
    assert_same_outcome,
    cartpole_flags,
    metrics,
    stop_at,
    training_flags,
)

CORRIDOR = ["import tests.parts", "Runner.create_environment_fn = @corridor"]
BATCH = "Runner.batch_seeds = True"


def test_threads_meet_in_one_call_of_the_full_width_and_go_on_when_one_leaves():
    batch, seen = SeedBatch([4, 5, 6, 7], present=[4, 5, 7]), []

    def program(static, totals, requests):
        seen.append((static, requests.tolist()))
        if static == "broken":
            raise ValueError(static)
        return totals + requests

    def seed(lane, statics):
        total = jnp.int32(0)
        try:
            for static in statics:
                call = Call(
                    program, static, (total, np.int32(lane + 1)), lambda: np.int32(0), static
                )
                total = batch.run(lane, call)
            return int(total)
        finally:
            batch.leave(lane)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        plans = {0: ["b", "b"], 1: ["b", "a", "b"], 3: ["b", "broken"]}
        *sound, broken = [pool.submit(seed, *plan) for plan in plans.items()]
    assert [each.result() for each in sound] == [2, 6]
    assert isinstance(broken.exception(), ValueError)
    assert seen == [
        ("b", [1, 2, 0, 4]),
        ("a", [0, 2, 0, 0]),
        ("b", [1, 2, 0, 0]),
        ("broken", [0, 0, 0, 4]),
    ]


def assert_agree(run, alone):
    for row, expected in zip(metrics(run), metrics(alone), strict=True):
        for name in ("agent_steps", "updates", "train_episode_lengths", "eval_episode_lengths"):
            assert row[name] == expected[name]
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    last = f"checkpoints/weights.{len(metrics(run)) - 1}.safetensors"
    ours, theirs = (load_file(Path(folder, last)) for folder in (run, alone))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, theirs)


def test_a_batched_seed_agrees_with_itself_alone_and_one_that_diverges_ends_alone(capsys):
    bindings = [*CORRIDOR, "Runner.interventions = [@SeedSpoiler()]", "Runner.evaluation_steps = 0"]
    bindings += ["SeedSpoiler.period = 60", "SeedSpoiler.chance = 0.5"]
    bindings += ["DQNAgent.target_update_period = 7", "Runner.max_steps_per_episode = 4"]
    assert train.main([*cartpole_flags("pack", *bindings, BATCH), "--seeds=0-3"]) == 1
    diverged = {path.parent for path in Path("pack").glob("*/diverged.json")}
    assert 0 < len(diverged) < 4
    assert f"{len(diverged)} of 4 seeds did not finish" in capsys.readouterr().err
    run = max(set(Path("pack").iterdir()) - diverged)
    assert json.loads((run / "run.json").read_text())["batch"] == [0, 1, 2, 3]
    assert train.main([*cartpole_flags("alone", *bindings), f"--seed={run.name[-1]}"]) == 0
    assert_agree(run, "alone")


CASES = {
    "rainbow_cartpole.gin": [
        *("Agent.min_replay_history = 1", "Agent.target_update_period = 10", "Runner.num_envs = 3"),
        *("Agent.update_period = 2", "Agent.stack_size = 2", "ReplayBuffer.replay_capacity = 150"),
        *("Runner.interventions = [@ReDo()]", "ReDo.period = 130"),
    ],
    "pqn_cartpole.gin": ["Agent.rollout_length = 5", "Runner.num_envs = 2"],
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", CASES)
def test_a_batch_resumes_exactly_with_any_of_its_seeds(preset, capsys):
    def main(folder, seeds, *more):
        bindings = [*TINY_CARTPOLE, *CORRIDOR, *CASES[preset], BATCH, *more]
        return train.main([*training_flags(preset, folder, bindings), seeds])

    assert main("unbroken", "--seeds=1-3") == 0
    assert main("alone", "--seed=2") == 0
    assert_agree("unbroken/seed_2", "alone")

    assert main("parts", "--seeds=1-3", "Runner.num_iterations = 1") == 0
    assert main("parts", "--seeds=3", "Runner.num_iterations = 2", "Runner.chunk_steps = 3") == 0
    assert main("parts", "--seeds=3,1,2") == 0
    assert "may differ" not in capsys.readouterr().err
    for seed in ("seed_1", "seed_2", "seed_3"):
        assert_same_outcome(f"parts/{seed}", f"unbroken/{seed}")

    with stop_at(350):
        main("parts/seed_1", "--seed=1", "Runner.num_iterations = 4")
    assert "trained in a batch of seeds 1, 2, 3, and goes on alone" in capsys.readouterr().err


def test_a_pack_that_cannot_be_a_batch_says_why(capsys):
    load_gin_configs("dqn_cartpole.gin", [*TINY_CARTPOLE, BATCH])
    assert "in one batch" not in Pack("pack", [0, 1]).preview()
    assert "has no effect: the environment is not in JAX" in capsys.readouterr().err


def test_seeds_with_the_replay_on_the_device_share_one_program(monkeypatch):
    load_gin_configs("dqn_cartpole.gin", [*TINY_CARTPOLE, *CORRIDOR])
    pack, played = Pack("pack", [0, 1, 2]), []

    def note(player, *_):
        played.append(player)
        raise FloatingPointError

    monkeypatch.setattr(Player, "_first_carry", note)
    with pytest.raises(FloatingPointError):
        pack.run_experiment()
    assert len(played) == 3 and len(set(played)) == 1
    assert len({runner.agent.executor.programs for runner in pack.runners}) == 1


def stored_in_batches(batches):
    """Descriptions for the runs seed_<n>, as `stored_batch` reads them."""

    def description(run):
        return {"batch": batches[int(run.root.name.removeprefix("seed_"))]}

    return mock.patch.object(RunDirectory, "description", description)


def test_seeds_that_were_trained_alone_go_on_alone_unless_a_batch_is_asked_for():
    runs = [RunDirectory(f"seed_{seed}") for seed in range(2)]
    with stored_in_batches([None, None]):
        found = [batching.lanes([0, 1], runs, is_bound=is_bound) for is_bound in (False, True)]
    assert found == [[], [0, 1]]


def test_a_resumed_sweep_keeps_the_seeds_of_each_batch_together():
    due = [PlannedRun(f"seed_{seed}", [f"--seed={seed}"], 1, None) for seed in range(3, 8)]
    with stored_in_batches([[0, 1, 2, 3]] * 4 + [[4, 5, 6, 7]] * 4):
        jobs = packs.group(due, {run.folder: 2 for run in due}, Path())
    assert [[run.folder[-1] for run in job] for job in jobs] == [["3"], ["4", "5", "6", "7"]]


def test_dopamines_log_has_the_totals_of_a_row_that_lists_only_its_last_episodes():
    row = {"iteration": 0, "agent_steps": 200, "train_episodes": 20, "train_average_return": 1.0}
    row |= {"train_episode_lengths": [10], "train_episode_returns": [1.0]}
    logs.write(
        Path("run/logs"), [row | {"train_steps_per_second": 1, "eval_steps_per_second": None}]
    )
    (read,) = logs.read(Path("run"), print)
    assert (read["train_steps"], read["train_episodes"]) == (200, 20)
