"""What a checkpoint costs to analyse, and how the analysis's memory grows."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import in_new_process, seconds, spread
from replay.disk import storage
from runner import coherence
from runner.run_experiment import create_runner, load_agent, load_gin_configs


def make_run(run: Path) -> None:
    """Rainbow on MsPacman, with 36,000 steps in its replay and a few updates made."""
    bindings = [
        "create_atari_environment.game_name = 'MsPacman'",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 36_000",
        "Runner.evaluation_steps = 0",
        "Runner.num_envs = 8",
        "RainbowAgent.min_replay_history = 35_900",
    ]
    load_gin_configs("rainbow.gin", bindings)
    create_runner(run).run_experiment()


def set_checkpoints(run: Path, count: int) -> None:
    """Copies the first checkpoint. Each copy has its own iteration, or the cache would skip it."""
    first = run / "checkpoints/weights.0.safetensors"
    for path in first.parent.glob("weights.[1-9]*"):
        path.unlink()
    saved = storage.load_tree(first)
    for iteration in range(1, count - 1):
        path = first.with_name(f"weights.{iteration}.safetensors")
        storage.save_tree(path, saved | {"iteration": iteration})


def analysis_seconds(run: Path, count: int) -> float:
    set_checkpoints(run, count)
    shutil.rmtree(run / "coherence", ignore_errors=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return seconds(lambda: coherence.main([f"--checkpoint_dir={run}"]))


def time_per_checkpoint(run: Path) -> None:
    analysis_seconds(run, 2)
    states = dict(np.load(run / "coherence/batch_size_8192/states.npz"))
    agent = load_agent(run)
    params = agent.learner.params

    def bare(jit, *names):
        forward = jit(lambda params, batch: agent.forward(params, batch).features)

        def work() -> None:
            features = [
                np.concatenate([forward(params, part) for part in np.split(states[name], 128)])
                for name in names
            ]
            np.linalg.svd(features[0].astype(np.float64), full_matrices=False)

        work()
        return work

    baselines = {
        "plain jit, the states": bare(jax.jit, "state"),
        "our XLA option, the states": bare(agent.jit, "state"),
        "our XLA option, the states and next states": bare(agent.jit, "state", "next_state"),
    }
    ours, theirs = [], {label: [] for label in baselines}
    for _ in range(3):
        # The difference leaves out what a call pays once: sampling, compiling and the plot.
        ours.append((analysis_seconds(run, 12) - analysis_seconds(run, 2)) / 10)
        for label, work in baselines.items():
            theirs[label].append(np.mean([seconds(work) for _ in range(2)]))
    print(f"A checkpoint at the default of 8,192 states: {spread(ours)} s")
    for label, times in theirs.items():
        print(
            f"  Forward pass and SVD, {label}: {spread(times)} s; "
            f"ratio {spread(np.divide(ours, times))}"
        )


def peak_memory(run: Path, count: int, num_states: int) -> None:
    set_checkpoints(run, count)
    shutil.rmtree(run / "coherence", ignore_errors=True)
    child = in_new_process(
        "-m", "runner.coherence", f"--checkpoint_dir={run}", f"--batch_size={num_states}"
    )
    print(
        f"{count} checkpoints at {num_states:,} states: peak {child.peak_bytes / 1e6:,.0f} MB",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        make_run(run)
        time_per_checkpoint(run)
        for count, num_states in [(20, 2048), (200, 2048), (2, 32_768)]:
            peak_memory(run, count, num_states)


if __name__ == "__main__":
    main()
