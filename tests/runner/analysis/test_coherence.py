import dataclasses
import functools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from replay.disk import storage
from runner import analysis, coherence, train
from runner.analysis import measures, plot
from runner.analysis.feature_analysis import FeatureAnalysis
from runner.analysis.states import load as load_states
from runner.envs.gym_lib import INPUT_BOUNDS
from runner.reporting import run_table
from tests.helpers import (
    finish,
    flip_a_bit,
    metrics,
    refuse,
    snapshot,
    start,
    train_cartpole,
    training_flags,
    wait_until,
)
from tests.replay.dopamine_files import write_shard
from tests.runner.analysis.helpers import (
    Output,
    analyse,
    attempt,
    coherence_q99_by_hand,
    perceptron,
)

TESTS = Path(__file__).parents[2]
SETTINGS = ["Runner.num_iterations = 7", "create_optimizer.learning_rate = 0.02"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("analysis") / "run", *SETTINGS)


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run_3"))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(plot, "save", lambda *_: None)


@pytest.fixture
def measured(monkeypatch, no_plots):
    """Grows by one for each checkpoint that goes through the network."""
    calls, measure = [], FeatureAnalysis.measure
    monkeypatch.setattr(FeatureAnalysis, "measure", lambda *args: calls.append(1) or measure(*args))
    return calls


def by_hand(run, iteration, states):
    """The two hidden layers and the greedy actions."""
    saved = safetensors.numpy.load_file(run / f"checkpoints/weights.{iteration}.safetensors")
    *layers, head = [
        (saved[f"params/{n}/kernel"], saved[f"params/{n}/bias"])
        for n in ("dense_0", "dense_1", "head")
    ]
    first, features = perceptron(states, layers, INPUT_BOUNDS["CartPole"])
    return first, features, (features @ head[0] + head[1]).argmax(axis=1)


def test_the_files_hold_what_the_weights_give_and_the_run_is_unchanged(run, capsys):
    before = snapshot(run)
    output = analyse(run)
    assert {
        name: data for name, data in snapshot(run).items() if not name.startswith("coherence/")
    } == before
    printed = capsys.readouterr().out
    assert "iteration coherence_q99 95% interval coherence" in " ".join(printed.split())
    assert "Measured on 64 states of CartPole-v1." in printed
    assert printed.endswith(f"The plot is {output.folder}/diagnostics.png\n")
    assert Image.open(output.folder / "diagnostics.png").width > 1500

    assert output["checkpoints.npy"].tolist() == list(range(-1, 7))
    assert (output["features.npy"].shape, output["norms.npy"].shape) == ((6, 64, 16), (8, 64))
    states = output["states.npz"]
    assert len(np.unique(states["state"], axis=0)) == 64
    first, features, actions = by_hand(run, 3, states["state"])
    np.testing.assert_allclose(output["features.npy"][4], features, atol=1e-4)
    value, norms = analysis.calculate_coherence(output["features.npy"][4])
    assert output["coherence.npy"][4] == output.column("coherence")[4] == value
    np.testing.assert_array_equal(output["norms.npy"][4], norms)
    expected = coherence_q99_by_hand(output["features.npy"][4])
    assert output.column("coherence_q99")[4] == pytest.approx(expected)
    assert output.column("coherence_q99_low")[4] < expected < output.column("coherence_q99_high")[4]
    assert str(Path.cwd()) not in (output.folder / "diagnostics.csv").read_text()

    goes_on = states["terminal"] == 0
    products = (features * by_hand(run, 3, states["next_state"])[1]).sum(axis=1)
    assert output.column("co_adaptation")[4] == pytest.approx(products[goes_on].mean(), rel=1e-4)
    assert output.column("policy_change")[4] == np.mean(
        actions != by_hand(run, 2, states["state"])[2]
    )
    assert output.column("dormant_ratio_0_dense_1")[4] == np.mean(features.max(axis=0) == 0)
    assert (
        output.column("dormant_ratio_0")[4]
        == np.mean(np.hstack([first, features]).max(axis=0) == 0)
        > 0
    )
    assert output.column("train_average_return")[1:].tolist() == [
        r["train_average_return"] for r in metrics(run)
    ]


def test_residual_mode_has_its_own_files_and_no_next_state_after_a_terminal(run, no_plots):
    plain = snapshot(analyse(run, "--residual_td=0").folder)
    output = analyse(run, "--residual_td=1", "--gamma=0.5")
    assert {
        name: data for name, data in snapshot(output.folder).items() if "residual_" not in name
    } == plain
    states = output["states.npz"]
    assert states["terminal"].any()
    features, following = (
        by_hand(run, "init", states[name])[1] for name in ("state", "next_state")
    )
    expected = features - 0.5 * following * (1 - states["terminal"][:, None])
    np.testing.assert_allclose(output["features.npy"][0], expected, atol=1e-5)


def test_a_second_call_computes_only_what_is_new_on_the_same_states(run, measured):
    output = analyse(run, "--checkpoint_every=3")
    assert (output["checkpoints.npy"].tolist(), len(measured)) == ([-1, 2, 5], 3)
    states, values = output["states.npz"]["state"], output["coherence.npy"]

    train_cartpole(run, *SETTINGS, "Runner.num_iterations = 9")
    (run / "checkpoints/weights.2.safetensors").unlink()
    analyse(run, "--checkpoint_every=3")
    assert (output["checkpoints.npy"].tolist(), len(measured)) == ([-1, 2, 5, 8], 4)
    np.testing.assert_array_equal(output["states.npz"]["state"], states)
    np.testing.assert_array_equal(output["coherence.npy"][:3], values)
    analyse(run)
    assert (output["checkpoints.npy"].tolist(), len(measured)) == (list(range(-1, 9)), 10)
    assert np.isfinite(output["features.npy"]).all()


@pytest.mark.parametrize(
    "change", ["--seed=1", "--debug_mode", "--gin_bindings=MLPNetwork.input_bounds=None"]
)
def test_results_of_other_settings_are_moved_aside_whole(run, measured, change, capsys):
    before = snapshot(analyse(run).folder)
    output = analyse(run, change)
    assert len(measured) == 16
    assert snapshot(output.folder / "earlier_1") | {".lock": b""} == before
    assert "earlier_1" in capsys.readouterr().err
    shutil.rmtree(run / "replay")
    assert snapshot(analyse(run).folder).items() >= before.items()  # They come back when asked for.
    assert len(measured) == 16


def test_too_few_states_are_drawn_again_when_the_replay_has_grown(run, measured, monkeypatch):
    def sizes_after(*flags):
        assert coherence.main([f"--checkpoint_dir={run}", "--checkpoint_every=99", *flags]) == 0
        return list(storage.numbered_files(run / "coherence", "batch_size_{}"))

    monkeypatch.setattr(measures, "default_num_states", lambda features: 50 * features)
    (short,) = sizes_after()
    assert 700 <= short < 800
    assert (sizes_after(), len(measured)) == ([short], 1)
    early = snapshot(Output(run, short).folder)

    train_cartpole(run, *SETTINGS, "Runner.num_iterations = 9")
    assert (sizes_after(), len(measured)) == ([short, 800], 2)
    assert snapshot(Output(run, short).folder) == early

    shutil.rmtree(run / "replay")  # With enough states, they are kept, and for both modes.
    assert (sizes_after("--residual_td"), len(measured)) == ([short, 800], 3)
    folder = Output(run, 800).folder
    assert (folder / "residual_states.npz").read_bytes() == (folder / "states.npz").read_bytes()


def test_the_default_number_of_states_follows_the_network(no_plots):
    run = train_cartpole("wide", "MLPNetwork.hidden_units = 130", "Runner.num_iterations = 0")
    assert coherence.main([f"--checkpoint_dir={run}", "--debug_mode"]) == 0
    assert Output(run, 16 * 130)["features.npy"].shape == (1, 2080, 130)


def test_what_has_no_effect_is_reported_and_a_shorter_run_drops_later_results(
    run, no_plots, capsys
):
    analyse(run, "--gin_bindings=DQNAgent.gamma=0.5", "--run_number=4", "--gamma=0.5")
    errors = capsys.readouterr().err
    for words in (
        "on the analysis: DQNAgent.gamma.",
        "--run_number has no effect",
        "--gamma has no effect",
    ):
        assert words in errors
    for iteration in range(2, 7):
        (run / f"checkpoints/weights.{iteration}.safetensors").unlink()
    assert analyse(run)["checkpoints.npy"].tolist() == [-1, 0, 1]


def test_damaged_and_non_finite_checkpoints_are_named_and_get_nan(run, capsys):
    flip_a_bit(run / "checkpoints/weights.1.safetensors")
    weights = storage.load_tree(run / "checkpoints/weights.3.safetensors")
    weights["params"]["dense_1"]["bias"] = np.full(16, np.nan, np.float32)
    storage.save_tree(run / "checkpoints/weights.3.safetensors", weights)
    output = analyse(run)
    errors = capsys.readouterr().err
    assert "weights.1.safetensors gets NaN: its file is damaged" in errors
    assert "weights.3.safetensors gets NaN: its features are NaN or infinite" in errors
    for values in (
        output["coherence.npy"],
        output["norms.npy"][:, 0],
        output["features.npy"][:, 0, 0],
        output.column("srank"),
    ):
        assert np.flatnonzero(np.isnan(values)).tolist() == [2, 4]


@pytest.mark.parametrize("size", [8, 16])
def test_with_no_more_states_than_features_coherence_is_nan(run, no_plots, size):
    assert attempt(run, f"--batch_size={size}", "--checkpoint_every=7") == 0
    output = Output(run, size)
    assert np.isnan(output["coherence.npy"]).all()
    for name in ("coherence", "coherence_q99", "coherence_q99_high", "effective_dimension"):
        assert np.isnan(output.column(name)).all()
    assert np.isfinite(output.column("srank")).all()


def test_features_of_rank_one_and_features_that_are_zero(run, no_plots):
    path = run / "checkpoints/weights.6.safetensors"
    weights = storage.load_tree(path)
    layer = weights["params"]["dense_1"]
    layer["kernel"] = np.tile(np.linspace(100, 900, 16, dtype=np.float32), (16, 1))
    layer["bias"] = np.zeros(16, np.float32)
    storage.save_tree(path, weights)
    output = analyse(run, "--checkpoint_every=7")
    assert output.column("rank")[1] > output.column("numerical_rank")[1] == 1
    assert output.column("rank_counts_rounding").tolist() == [0, 1]
    only = by_hand(run, 6, output["states.npz"]["state"])[0].sum(axis=1)
    expected = np.quantile(only**2, 0.99) / np.mean(only**2)
    assert output.column("coherence_q99")[1] == pytest.approx(expected, rel=1e-4)

    layer["kernel"] *= -1
    storage.save_tree(path, weights)
    output = analyse(run, "--checkpoint_every=7")
    assert output.column("collapsed").tolist() == [0, 1]
    assert np.isnan([output["coherence.npy"][1], output.column("coherence_q99")[1]]).all()


def test_a_bfloat16_run_is_measured_in_float32(run, no_plots):
    expected = analyse(run, "--checkpoint_every=99")["features.npy"]
    half = train_cartpole(
        "half", "MLPNetwork.compute_dtype = 'bfloat16'", "Runner.num_iterations = 0"
    )
    output = analyse(half, f"--states={Output(run).folder}/states.npz")
    np.testing.assert_allclose(output["features.npy"], expected, atol=1e-6)


def test_a_sweep_is_compared_on_the_same_states_and_one_failure_stops_no_other(
    run, no_plots, capsys
):
    given = analyse(run).folder / "states.npz"
    Path("sweep/b").mkdir(parents=True)
    Path("sweep/b/rainbow").symlink_to(train_cartpole("elsewhere", agent="rainbow").resolve())
    shutil.copytree(run, "sweep/a", ignore=shutil.ignore_patterns("config.gin", "coherence"))
    assert coherence.main(["--checkpoint_dir=sweep", f"--states={given}"]) == 1
    assert "1 of 2 runs were not analysed: sweep/a." in capsys.readouterr().err
    np.testing.assert_array_equal(
        Output("sweep/b/rainbow")["states.npz"]["state"], np.load(given)["state"]
    )


@pytest.mark.slow
def test_with_only_its_directory_a_short_atari_run_is_analysed_on_all_its_states(
    run, no_plots, capsys
):
    bindings = ["import tests.parts", "DQNAgent.network = @SmallNetwork", "Runner.num_envs = 2"]
    assert train.main([*training_flags("dqn.gin", "pong", bindings), "--debug"]) == 0
    assert coherence.main(["--checkpoint_dir=pong"]) == 0
    assert Output("pong", 400)["states.npz"]["state"].shape == (400, 84, 84, 4)

    frames = np.zeros((100, 84, 84), np.uint8)
    write_shard(Path("data/Pong/1/replay_logs"), 0, frames, actions=17)
    write_shard(Path("data/Qbert/1/replay_logs"), 0, frames)
    for flag, message in [
        ("--replay_dir=data/Qbert/1", "holds Qbert, and the agent played Pong"),
        ("--replay_dir=data/Qbert", "has no replay of Pong. It has Qbert."),
        ("--replay_dir=data/Pong/1", "holds action 17, and the agent has only 6"),
        (f"--replay_dir={run}", "holds CartPole-v1, and the agent played Pong"),
        (
            f"--states={analyse(run).folder}/states.npz",
            "states of shape (4, 1), and the agent takes (84, 84, 4)",
        ),
    ]:
        assert attempt("pong", flag) == 1
        assert message in capsys.readouterr().err


def test_a_dataset_root_gives_the_run_that_the_directory_is_named_for(run, no_plots, capsys):
    for number in (3, 5):
        write_shard(
            Path(f"data/CartPole-v1/{number}/replay_logs"), 10, np.full((100, 4, 1), float(number))
        )
    assert np.unique(analyse(run, "--replay_dir=data")["states.npz"]["state"]) == [3]
    assert "data/CartPole-v1/3/replay_logs" in capsys.readouterr().err
    assert np.unique(
        analyse(run, "--replay_dir=data", "--run_number=5")["states.npz"]["state"]
    ) == [5]
    assert attempt(run, "--replay_dir=data", "--run_number=1") == 1
    assert "no run 1. Pass --run_number, one of 3, 5." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--checkpoint_dir=absent"], "no directory absent"),
        (["--checkpoint_dir=empty"], "empty holds no run"),
        (["--replay_dir=absent"], "no replay directory absent"),
        (["--replay_dir=empty"], "empty holds no replay"),
        (["--replay_dir=wide"], "shape (9,) and type float32, not (4,)"),
        (["--replay_dir=cut"], "observation_ckpt.0.gz is cut off"),
        (["--batch_size=5000"], "--batch_size is 5,000, and there are only 7"),
        (["--states=run_3/run.json"], "is not a states.npz"),
        (["--game=Pong"], "played CartPole-v1"),
        (["--agent_name=jax_rainbow"], "has a DQNAgent"),
        (["--residual_td", "0"], "'0' belongs to no flag"),
        (["--gamma=nan", "--residual_td"], "gamma"),
        (["--gin_bindings=MLPNetwork.hidden_units=32"], "do not fit"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(run, flags, message, capsys):
    Path("empty").mkdir()
    write_shard(Path("wide"), 0, np.zeros((100, 9), np.float32))
    write_shard(Path("cut"), 0, np.random.default_rng(0).random((100, 4)))
    cut = Path("cut/$store$_observation_ckpt.0.gz")
    cut.write_bytes(cut.read_bytes()[:1000])
    assert attempt(run, *flags) == 1
    assert message in capsys.readouterr().err
    assert not (run / "coherence").exists()


def has_cached(folder, entries):
    return (folder / "states.npz").exists() and len([*folder.glob("cache/[!.]*")]) >= entries


@pytest.mark.slow
def test_killed_midway_and_called_again_it_writes_the_same_files(run):
    for iteration in range(7, 60):
        saved = storage.load_tree(run / f"checkpoints/weights.{iteration % 7}.safetensors")
        path = run / f"checkpoints/weights.{iteration}.safetensors"
        storage.save_tree(path, saved | {"iteration": iteration})
    shutil.copytree(run, "killed")
    unbroken, killed = analyse(run), Output("killed")
    for entries in (0, 5, 32):
        process = start("coherence", ["--checkpoint_dir=killed", "--batch_size=64"])
        assert wait_until(functools.partial(has_cached, killed.folder, entries), process)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
    assert 20 < len(killed["coherence.npy"]) < 61
    analyse("killed")
    assert snapshot(killed.folder) == snapshot(unbroken.folder)


def test_a_read_only_run_is_refused_and_out_takes_its_results(run, no_plots, capsys, monkeypatch):
    # File modes do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, mode: "run_3" not in Path(path).parts)
    before = snapshot(run)
    assert attempt(run) == 1
    assert (
        "Cannot write to run_3. Name a folder for the results with --out."
        in capsys.readouterr().err
    )
    assert attempt(run, "--out=one/coherence") == 0
    assert snapshot(run) == before

    for name in ("a/seed_0", "b/seed_0"):
        shutil.copytree(run, f"sweep/{name}")
    assert attempt("sweep", "--out=many") == 0
    files = sorted(Path("many").rglob("coherence.npy"))
    assert [str(path.parent) for path in files] == [f"many/{n}/seed_0/batch_size_64" for n in "ab"]
    np.testing.assert_array_equal(np.load(files[0]), Output("one")["coherence.npy"])


def test_another_run_in_the_same_place_inherits_neither_results_nor_states(run, no_plots):
    earlier = analyse(run)["states.npz"]["state"]
    other = train_cartpole("other", "Runner.seed = 1")
    other.joinpath("checkpoints/weights.1.safetensors").unlink()
    shutil.move(run / "coherence", other)
    output = analyse(other)
    assert output["checkpoints.npy"].tolist() == [-1, 0, 2]
    assert not np.array_equal(output["states.npz"]["state"], earlier)


def test_the_cache_goes_by_contents_and_repairs_itself(run, measured):
    output = analyse(run, "--checkpoint_every=7")
    values, path = output["coherence.npy"], run / "checkpoints/weights.6.safetensors"
    os.utime(path, (1, 1))
    analyse(run, "--checkpoint_every=7")
    assert len(measured) == 2

    original = path.read_bytes()
    shutil.copy(run / "checkpoints/weights.0.safetensors", path)
    os.utime(path, (1, 1))
    assert analyse(run, "--checkpoint_every=7")["coherence.npy"][1] != values[1]
    path.write_bytes(original)
    np.testing.assert_array_equal(analyse(run, "--checkpoint_every=7")["coherence.npy"], values)
    assert len(measured) == 3

    for entry in output.folder.glob("cache/*"):
        flip_a_bit(entry)
    np.testing.assert_array_equal(analyse(run, "--checkpoint_every=7")["coherence.npy"], values)
    assert np.isfinite(output["features.npy"]).all()


@pytest.mark.parametrize("names_its_run", [True, False])
def test_an_analysis_of_an_earlier_release_is_kept_and_carried_on(no_plots, names_its_run, capsys):
    run = Path(shutil.copytree(TESTS / "stored_runs/format_2", "run"))
    shutil.copytree(TESTS / "runner/analysis/stored_0_4_3", run / "coherence")
    output = Output(run, 32)
    if not names_its_run:  # As in 0.2.0.
        settings = json.loads((output.folder / "settings.json").read_text())
        del settings["training_id"]
        storage.save_json(output.folder / "settings.json", settings)
    before, features = snapshot(output.folder), output["features.npy"]
    columns = {name: output.column(name) for name in ("coherence", "plasticity", "policy_change")}
    reported = [row["coherence"] for row in run_table([run]) if row["iteration"] >= 0]
    assert reported == columns["coherence"][1:].tolist()

    shutil.rmtree(run / "replay")
    (run / "checkpoints/weights.0.safetensors").unlink()
    assert attempt(run, "--batch_size=32") == 0
    assert snapshot(output.folder / "earlier_1") == before
    assert "They are now in run/coherence/batch_size_32/earlier_1" in capsys.readouterr().err
    for name, values in columns.items():
        np.testing.assert_allclose(output.column(name), values, rtol=1e-4)
    np.testing.assert_allclose(output["features.npy"], features, atol=1e-5)
    assert np.isnan(output.column("coherence_q99")).tolist() == [False, True, False]


def test_the_residual_takes_the_runs_own_gamma(no_plots):
    run = train_cartpole("run", "DQNAgent.gamma = 0.7", "Runner.num_iterations = 0")
    output = analyse(run, "--residual_td", "--debug_mode")
    features, following = (
        by_hand(run, "init", output["states.npz"][name])[1] for name in ("state", "next_state")
    )
    np.testing.assert_allclose(output["features.npy"][0], features - 0.7 * following, atol=1e-4)


def test_next_states_that_are_several_steps_ahead_give_no_one_step_measure(run, no_plots, capsys):
    drawn = load_states(analyse(run, "--checkpoint_every=99").folder / "states.npz")
    dataclasses.replace(drawn, horizon=3).save(Path("three.npz"))
    assert attempt(run, "--states=three.npz", "--residual_td") == 1
    assert "are 3 steps ahead" in capsys.readouterr().err
    output = analyse(run, "--states=three.npz", "--checkpoint_every=99")
    assert np.isnan(output.column("co_adaptation")).all()


def test_an_offline_run_is_analysed_on_the_datasets_run_that_it_trained_on(no_plots):
    for number in (1, 2):
        frames = np.full((100, 4, 1), float(number))
        write_shard(Path(f"data/CartPole-v1/{number}/replay_logs"), 0, frames)
    bindings = ["Runner.replay_dir = 'data'", "OfflineData.run_number = 2"]
    run = train_cartpole("seed_1", *bindings, "Runner.num_iterations = 0")
    assert np.unique(analyse(run)["states.npz"]["state"]) == [2]


def test_unreadable_files_and_folders_are_named(run, no_plots, capsys, monkeypatch):
    for name in "abc":
        shutil.copytree(run, f"sweep/{name}")
    refuse(monkeypatch, (os, "scandir"), "sweep/a")
    refuse(monkeypatch, (Path, "open"), "b/run.json")
    refuse(monkeypatch, (Path, "open"), "c/metrics.jsonl")
    assert attempt("sweep", "--checkpoint_every=7") == 1
    errors = capsys.readouterr().err
    for words in ("sweep/a cannot be read", "b/run.json", "c/metrics.jsonl", "analysed: sweep/b."):
        assert words in errors
    assert Output("sweep/c")["checkpoints.npy"].tolist() == [-1, 6]
