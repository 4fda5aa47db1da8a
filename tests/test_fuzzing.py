"""Every reader, on seeded damage: a clear error or the right data, and never anything else."""

import gzip
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from replay.errors import UserError
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner.analysis import states
from runner.compat import checkpoints as dopamine_checkpoints
from runner.compat import logs
from runner.config import resolved_config
from runner.loading import saved_agent
from runner.reporting import load_report
from runner.run_experiment import load_gin_configs
from runner.runs import checkpoints
from runner.runs.run_directory import RunDirectory
from runner.sweeps import manifest, status
from tests.helpers import ROOT
from tests.replay import dopamine_files, test_stacked_shard
from tests.runner.analysis.test_dopamine_runs import cartpole
from tests.runner.compat.test_dopamine_gin import MOUNTAIN_CAR, TF

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[150, pytest.param(3000, marks=pytest.mark.slow)])
def trials(request):
    return request.param


def damaged(data, rng):
    at, other = sorted(rng.integers(len(data), size=2).tolist())
    return [
        data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :],
        data[:at] + rng.bytes(4) + data[at + 4 :],
        data[:other],
        data[:at] + data[other:],
        data[:other] + data[at:],
    ][rng.integers(5)]


def fuzz(paths, read, trials, *, checked, damage=damaged):
    """A format that is not `checked` has no checksum, so it may also read as other data."""
    rng, expected, refusals = np.random.default_rng(0), read(), 0
    for path in rng.choice(sorted(paths), trials):
        whole = path.read_bytes()
        path.write_bytes(damage(whole, rng))
        try:
            found = read()
            if checked:
                np.testing.assert_equal(found, expected)
        except UserError:
            refusals += 1
        path.write_bytes(whole)
    assert refusals


def all_transitions(folder, suffix, shape, stack_size, dtype):
    replay = FixedReplayBuffer(folder, suffix, shape, stack_size, 999, 1, observation_dtype=dtype)
    return tuple(replay.sample_transition_batch(indices=replay.valid_indices))


@pytest.fixture
def run():
    return RunDirectory(shutil.copytree(ROOT / "tests/stored_runs/format_1", "run"))


def test_segments(run, trials):
    path = min(run.replay.iterdir())
    suffix = path.name.split(".")[1]
    fuzz(
        [path],
        lambda: all_transitions(run.replay, suffix, (4,), 1, np.float32),
        trials,
        checked=True,
    )


def test_saves(run, trials):
    older, newest = sorted(run.checkpoints.glob("state.*"))
    older.unlink()
    fuzz([newest], lambda: checkpoints.read_newest(run), trials, checked=True)


def test_a_runs_description_and_metrics(run, trials):
    def read():
        saved_agent.SavedSpaces(**run.description()["spaces"])
        run.require_same_run(resolved_config.resolve({}))
        status.of(Path(), manifest.PlannedRun("run", [], 3, 1.0))
        load_report(["run"])

    fuzz([run.run_json, run.metrics], read, trials, checked=False)


def test_a_sweeps_manifest(run, trials):
    manifest.add(Path(), [manifest.PlannedRun("run", ["--seed=1"], 3, 1.0, "7_1")])

    def read():
        return [status.of(Path(), planned) for planned in manifest.read(Path()).values()]

    fuzz([Path("sweep.json")], read, trials, checked=False)


@pytest.mark.parametrize("inside_the_gzip", [False, True])
def test_shards(trials, inside_the_gzip):
    frames = np.random.default_rng(0).integers(4, size=(30, 2), dtype=np.uint8)
    dopamine_files.write_shard(Path("shards"), 0, frames, terminals=np.arange(30) % 9 == 8)
    dopamine_files.write_array(Path("shards"), "invalid_range", 0, np.array([29, 0, 1]))
    Path("shards/episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(pickle.dumps({8, 13})))

    def inside(data, rng):
        return gzip.compress(damaged(gzip.decompress(data), rng))

    fuzz(
        Path("shards").iterdir(),
        lambda: all_transitions("shards", 0, (2,), 2, np.uint8),
        trials,
        checked=not inside_the_gzip,
        damage=inside if inside_the_gzip else damaged,
    )


def test_msgpack_replay(trials):
    test_stacked_shard.write("run", test_stacked_shard.FRAMES[:8], 2, 1)
    paths = Path("run").glob("**/*.msgpack")
    fuzz(paths, lambda: all_transitions("run", 3, (3, 2), 2, np.uint8), trials, checked=False)


def test_dopamines_pickles(trials):
    statistics = {"train_average_return": [np.float64(1)], "train_episode_lengths": [1, 2]}
    Path("log_0").write_bytes(pickle.dumps({"iteration_0": statistics}, protocol=2))
    Path("ckpt.0").write_bytes(pickle.dumps({"online_params": {"params": cartpole(2)}}))

    def read():
        return load_report(["."]), dopamine_checkpoints.read_weights(Path("ckpt.0"))

    assert logs.find(Path())
    fuzz(Path().iterdir(), read, trials, checked=False)


def test_states(trials):
    path, numbers = Path("states.npz"), np.arange(3)
    states.States(np.eye(3), numbers, numbers, np.eye(3), numbers, "Pong").save(path)
    fuzz([path], lambda: states.load(path).digest(), trials, checked=True)


def shuffled_words(data, rng):
    """Damage that still parses, and so reaches the translation."""
    lines = data.decode().splitlines()
    values = ["None", "'text'", "-1", "[]", "{1: [2]}", "@nothing", "%X", "True", "(1, 2)"]
    values += re.findall("= (.*)", data.decode())
    for at in rng.integers(len(lines), size=2):
        lines[at] = re.sub("= .*", f"= {rng.choice(values)}", lines[at]) * (rng.random() < 0.8)
    return "\n".join(lines).encode()


@pytest.mark.parametrize("damage", [damaged, shuffled_words])
def test_gin_files_and_their_translation(trials, damage):
    texts = [
        MOUNTAIN_CAR,
        f"{TF}RainbowAgent.optimizer = @tf.train.RMSPropOptimizer()\nRainbowAgent.vmax = 5\n"
        "tf.train.RMSPropOptimizer.momentum = 0\nRunner.game_name = 'Pong'\n",
        f"{TF}JaxFullRainbowAgent.num_atoms = 1\nJaxFullRainbowAgent.distributional = False\n"
        "MaxEpisodeEvalRunner.max_noops = 3\n"
        "PrioritizedSamplingDistribution.priority_exponent = 1\n",
        (ROOT / "configs/der.gin").read_text(),
    ]
    for text in texts:
        (path := Path("mine.gin")).write_text(text)
        fuzz(
            [path], lambda: load_gin_configs("mine.gin"), trials // 3, checked=False, damage=damage
        )
