"""One process's share of a run: it resumes, plays iterations, and saves."""

import contextlib
import json
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import gin
import numpy as np

from agents import seeds
from agents.base_agent import BaseAgent
from agents.learning.intervener import Intervener
from agents.protocols import Intervention
from replay.disk import storage
from replay.disk.archive import ReplayArchive
from replay.disk.storage import Tree
from replay.errors import DamagedFileError
from runner.analysis import diagnostics
from runner.config.plan import Plan
from runner.envs.factory import EnvFactory
from runner.output import console, metrics, wandb_sink
from runner.runs.checkpoints import Checkpoints
from runner.runs.run_directory import RunDirectory
from runner.training import offline, resources
from runner.training.offline import OfflineData, OfflinePhase
from runner.training.phase import Phase, PlayedPhase
from runner.training.run_status import RunStatus, summary
from runner.training.signals import StopSignals
from runner.training.stop_rules import (
    EpisodeCount,
    EpisodesPastSteps,
    ExactTrainingSteps,
    TrainingSteps,
)


class Parts(NamedTuple):
    agent: BaseAgent
    envs: EnvFactory
    eval_envs: EnvFactory
    interventions: Sequence[Intervention]
    offline_data: OfflineData | None


class Session:
    def __init__(self, plan: Plan, directory: RunDirectory, parts: Parts) -> None:
        agent, envs, eval_envs, interventions, offline_data = parts
        self._plan = plan
        self._directory = directory
        self._agent = agent
        self._frames_per_step = envs.frames_per_step
        self._checkpoints = Checkpoints(directory)
        self._archive = ReplayArchive(directory.replay, keep=plan.keep_replay, game=envs.name)
        self._machine = resources.describe_machine()

        cap = plan.max_steps_per_episode
        self._training: Phase = (
            OfflinePhase(offline_data)
            if offline_data
            else PlayedPhase(
                "train",
                lambda: envs.vector(plan.num_envs),
                agent,
                cap,
                TrainingSteps if plan.finish_episodes else ExactTrainingSteps,
                agent.stopwatch,
            )
        )
        self._evaluation = PlayedPhase(
            "eval",
            lambda: eval_envs.vector(plan.num_eval_envs or plan.num_envs),
            agent,
            cap,
            EpisodeCount if plan.evaluation_episodes else EpisodesPastSteps,
        )
        self._intervener = Intervener(agent, interventions)
        self._dataset = offline_data.checksums if offline_data else None
        self._rows: list[Tree] = []  # The metrics of each finished iteration.
        self._origin = self._saved_at = time.monotonic()

    @property
    def iterations_done(self) -> int:
        return len(self._rows)

    @property
    def has_succeeded(self) -> bool:
        target = self._plan.successful_score
        return target is not None and any(self._score(row) >= target for row in self._rows)

    def close(self) -> None:
        self._training.close()
        self._evaluation.close()

    def resume_or_start(self) -> None:
        state = self._load_newest()
        if state is None:
            self._save_weights("init")
            self._save()
            return

        offline.require_same_dataset(state.get("dataset"), self._dataset, self._plan.replay_dir)
        self._rows = json.loads(state["rows"].tobytes())
        if "interventions" in state:
            self._intervener.load_state(state["interventions"])
        if len(self._rows) < self._plan.num_iterations and not self.has_succeeded:
            console.say(
                f"Resuming in iteration {len(self._rows)}, at step {self._agent.training_steps:,}."
            )
            if changes := resources.machine_changes(state["machine"], self._machine):
                console.warn(f"The run may differ from an unbroken one: {'; '.join(changes)}.")
            self._training.restore(state["training"])
            self._evaluation.restore(state["evaluation"])
        self._saved_at = time.monotonic()
        self._origin = self._saved_at - state["elapsed_seconds"]

    def _load_newest(self) -> Tree | None:
        def adopt(state: Tree, skip_damage: bool = False) -> None:
            self._agent.load_state(state["agent"], self._archive, skip_damage=skip_damage)

        try:
            return self._checkpoints.load_newest(adopt)
        except DamagedFileError:
            if not self._plan.skip_damaged_replay:
                raise
        return self._checkpoints.load_newest(lambda state: adopt(state, skip_damage=True))

    def run(self, signals: StopSignals) -> None:
        plan, training, evaluation = self._plan, self._training, self._evaluation
        status = RunStatus(plan, self._rows, training, evaluation)
        with contextlib.ExitStack() as stack:
            sinks = [stack.enter_context(metrics.MetricsWriter(self._directory, self._rows)).append]
            if plan.wandb_project:
                sink = wandb_sink.opened(plan.wandb_project, self._directory, self._rows)
                sinks.append(stack.enter_context(sink))
            tick = stack.enter_context(console.progress(status))
            signals.defer()
            for iteration in range(len(self._rows), plan.num_iterations):
                if self.has_succeeded:
                    break
                for phase, budget, seed in self._turns(iteration):
                    for _ in phase.play(budget, seed):
                        self._between_rounds(signals)
                        tick()
                row = self._finish(iteration)
                for send in sinks:
                    send(row)
                console.say(summary(row))

    def _turns(self, iteration: int) -> list[tuple[Phase, int, np.random.SeedSequence]]:
        plan, budget = self._plan, self._plan.training_steps
        if plan.num_envs > 1:  # Rounds overshoot a budget. Make up for it, so that no drift builds.
            budget = (iteration + 1) * budget - (self._rows[-1]["agent_steps"] if self._rows else 0)
        seed = seeds.derive(plan.seed, seeds.Stream.TRAINING_ENVS)
        if self._dataset:
            seed = seeds.derive(plan.seed, seeds.Stream.OFFLINE_DATA, iteration)
        return [
            (self._training, budget, seed),
            (
                self._evaluation,
                plan.evaluation_budget,
                seeds.derive(plan.seed, seeds.Stream.EVALUATION_ENVS, iteration),
            ),
        ]

    def _between_rounds(self, signals: StopSignals) -> None:
        self._intervener.catch_up()
        self._archive.keep_up_with(self._agent.replay)
        if signals.received:
            self._save()
            console.say(
                f"{signals.received.name}: saved at step {self._agent.training_steps:,} in "
                f"{self._directory.root}. Run the same command to go on."
            )
            signals.stop()
        if time.monotonic() - self._saved_at >= self._plan.save_every_seconds:
            self._save()

    def _finish(self, iteration: int) -> Tree:
        agent = self._agent
        row = {
            "iteration": iteration,
            "agent_steps": agent.training_steps,
            "frames": agent.training_steps * self._frames_per_step,
            "updates": agent.updates,
            "elapsed_seconds": time.monotonic() - self._origin,
            **self._training.take_metrics(),
            **self._evaluation.take_metrics(),
            "loss": None,
            **agent.take_metrics(),
            **{f"{part}_seconds": spent for part, spent in agent.stopwatch.take().items()},
        }
        row |= self._intervener.metrics()
        plan = self._plan
        row |= diagnostics.measure(agent, plan.diagnostics, plan.diagnostic_states, iteration, row)
        if row["loss"] is not None and not math.isfinite(row["loss"]):
            console.warn(
                f"The loss is {row['loss']} in iteration {iteration}: training has diverged."
            )
        anneal_end = gin.get_bindings("create_optimizer").get("anneal_end")
        if anneal_end and agent.updates > 1.01 * anneal_end:
            console.warn(
                f"The learning rate has been 0 since update {anneal_end:,.0f}, which is "
                "create_optimizer.anneal_end. A longer run needs a larger one from its start."
            )
        is_best = self._score(row) > max(map(self._score, self._rows), default=-math.inf)
        self._rows.append(row)

        # Weights come first: if the save is never committed, the iteration writes them again.
        self._save_weights(iteration)
        if is_best:
            self._save_weights("best")
        self._save()
        if iteration % self._plan.keep_weights_every:
            self._directory.weights(iteration - 1).unlink(missing_ok=True)
        return row

    def _score(self, row: Tree) -> float:
        score = metrics.score(row)
        return -math.inf if score is None else score

    def _save_weights(self, name: int | str) -> None:
        position = {"iteration": len(self._rows) - 1, "agent_steps": self._agent.training_steps}
        storage.save_tree(
            self._directory.weights(name), {"params": self._agent.learner.weights(), **position}
        )

    def _save(self) -> None:
        state = {
            "agent": self._agent.state(self._archive),
            "training": self._training.state(),
            "evaluation": self._evaluation.state(),
            # As a tensor, since a safetensors header may not pass 100 MB.
            "rows": np.frombuffer(json.dumps(self._rows).encode(), np.uint8),
            "elapsed_seconds": time.monotonic() - self._origin,
            "machine": self._machine,
            "interventions": self._intervener.state(),
            "dataset": self._dataset,
        }
        self._checkpoints.commit(state, self._archive)
        self._saved_at = time.monotonic()
