"""Whole runs on gymnax's CartPole, with their saves, beside Rejax and a plain `lax.scan`.

python -m benchmarks.jax_envs [pqn_16] [pqn_1024] [pack] [batch] [dqn]

It needs gymnax 1.1 and Rejax 0.1.3. The first iteration of each run compiles, and is left out.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from agents.backend import sharing
from benchmarks import jax_peers as peers
from benchmarks.common import Row, show, spread
from runner.pack import Pack
from runner.run_experiment import create_runner, load_gin_configs, prepare_process
from runner.runs import metrics

ITERATIONS = 3


class Case(NamedTuple):
    title: str
    num_envs: int
    steps: int  # In an iteration of one seed.
    agent: str = "pqn"
    seeds: int = 1
    batch_seeds: bool = False
    turns: int = 3


CASES = {
    "pqn_16": Case("PQN, 16 environments", 16, 256_000),
    "pqn_1024": Case("PQN, 1,024 environments", 1024, 1_310_720),
    "pack": Case("PQN, 16 seeds of 16 environments, in threads", 16, 128_000, seeds=16),
    "batch": Case("The same seeds in one batch", 16, 128_000, seeds=16, batch_seeds=True),
    "dqn": Case("DQN, 4 environments", peers.DQN_ENVS, 64_000, "dqn", turns=7),
}


def bindings(case: Case) -> list[str]:
    agent = f"{case.agent.upper()}Agent"
    values: dict[str, Any] = {
        "create_agent.agent_name": case.agent,
        "create_gymnax_environment.environment_name": "CartPole-v1",
        "create_runner.schedule": "continuous_train",
        "Runner.num_iterations": ITERATIONS,
        "Runner.training_steps": case.steps,
        "Runner.num_envs": case.num_envs,
        "Runner.batch_seeds": case.batch_seeds,
        "MLPNetwork.hidden_units": peers.UNITS,
        "create_optimizer.learning_rate": peers.LEARNING_RATE,
        "create_optimizer.eps": 1e-8,
        f"{agent}.epsilon_train": peers.EPSILON,
        f"{agent}.epsilon_decay_period": 0,
    }
    if case.agent == "pqn":
        values |= {
            "MLPNetwork.layer_norm": True,
            "PQNAgent.rollout_length": peers.ROLLOUT,
            "PQNAgent.num_epochs": peers.EPOCHS,
            "ReplayBuffer.batch_size": case.num_envs * peers.ROLLOUT // peers.MINIBATCHES,
            "ReplayBuffer.replay_capacity": 100_000,  # As in `pqn_minatar.gin`.
        }
    else:
        values |= {
            "DQNAgent.min_replay_history": peers.DQN_BATCH,
            "DQNAgent.update_period": case.num_envs,
            "DQNAgent.target_update_period": peers.DQN_TARGET_PERIOD,
            "ReplayBuffer.batch_size": peers.DQN_BATCH,
            "ReplayBuffer.replay_capacity": peers.DQN_CAPACITY,
        }
    return [
        "Runner.create_environment_fn = @create_gymnax_environment",
        f"{agent}.network = @MLPNetwork",
        *(f"{name} = {value!r}" for name, value in values.items()),
    ]


class Timing(NamedTuple):
    steps_per_second: float
    outside: float = np.nan  # The share of the time, saves and all, outside the compiled program.


def ours(case: Case) -> Timing:
    load_gin_configs([], bindings(case))
    with tempfile.TemporaryDirectory() as folder:
        if case.seeds > 1:
            Pack(folder, range(case.seeds)).run_experiment()
        else:
            inside = _seconds_in_program(Path(folder, "run"), case.steps)
        runs = [metrics.read(path) for path in Path(folder).glob("*/metrics.jsonl")]
    # From the first seed's end of its first iteration, so a seed that lags counts against us.
    firsts, lasts = ([rows[index]["elapsed_seconds"] for rows in runs] for index in (0, -1))
    seconds = max(lasts) - min(firsts)
    rate = sum(rows[-1]["agent_steps"] - rows[0]["agent_steps"] for rows in runs) / seconds
    return Timing(rate) if case.seeds > 1 else Timing(rate, 1 - inside / seconds)


def _seconds_in_program(folder: Path, after_step: int) -> float:
    """Runs the experiment, and times the chunks' program from that step on."""
    runner, seconds = create_runner(folder), []
    runner.agent.replay_location = "device"
    programs = runner.agent.executor.programs
    play = programs.play

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = jax.block_until_ready(play(*arguments))
        if runner.agent.training_steps >= after_step:
            seconds.append(time.perf_counter() - started)
        return result

    with mock.patch.object(programs, "play", timed):
        runner.run_experiment()
    return sum(seconds)


@functools.cache
def _compiled_peer(agent: str, num_envs: int, steps: int, seeds: int) -> Callable[[], float]:
    train = peers.rejax_pqn(num_envs, steps) if agent == "pqn" else peers.scanned_dqn(steps)
    return peers.timed(train, steps, seeds)


def _peer(case: Case) -> Callable[[], float]:
    return _compiled_peer(case.agent, case.num_envs, (ITERATIONS - 1) * case.steps, case.seeds)


def rows(names: Sequence[str] = tuple(CASES)) -> Iterator[Row]:
    cases = [CASES[name] for name in names]
    compiled = list(map(_peer, cases))  # First, so that they draw random numbers in JAX's own way.
    prepare_process()
    for case, peer in zip(cases, compiled, strict=True):
        with sharing.among_seeds():  # The turns compile once.
            own, outside, theirs = np.transpose([(*ours(case), peer()) for _ in range(case.turns)])
        name = "Rejax" if case.agent == "pqn" else "the plain scan"
        figures = f"{spread(own, 0)}; {name} {spread(theirs, 0)}; ratio {spread(own / theirs)}"
        yield f"{case.title}, steps/s", figures
        if case.seeds == 1:
            yield "Its time outside the compiled program, %", spread(100 * outside, 1)


if __name__ == "__main__":
    show(rows(sys.argv[1:] or tuple(CASES)))
