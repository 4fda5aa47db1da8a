"""Trains a run to its end, from its last save: it joins the iterations, the saves and the logs."""

from agents.learning.driver import DivergenceError
from runner.config.plan import Plan
from runner.output import console
from runner.runs import divergence
from runner.runs.history import History
from runner.runs.run_directory import RunDirectory
from runner.training import notices, sinks
from runner.training.iterations import Iterations, Parts
from runner.training.run_status import RunStatus, summary
from runner.training.saver import Saver
from runner.training.signals import StopSignals


class Trainer:
    def __init__(self, plan: Plan, directory: RunDirectory, parts: Parts) -> None:
        self._plan, self._directory, self._agent = plan, directory, parts.agent
        self.history = History(parts.curriculum.task_names)
        self._iterations = Iterations(plan, parts, self.history)
        self._saver = Saver(plan, directory, parts, self._iterations)

    def close(self) -> None:
        self._iterations.close()

    def resume_or_start(self) -> None:
        self._saver.resume_or_start()

    def run(self, signals: StopSignals) -> None:
        """A run that diverges stops with no further save, and is marked."""
        agent = self._agent
        if self._iterations.finished:
            self._run(signals)
            return
        try:
            self._run(signals)
        except DivergenceError as error:
            divergence.record(
                self._directory, agent_steps=agent.training_steps, update=error.update
            )
            error.message += f" {self._directory.root} keeps its last save from before that."
            raise
        notices.warn_if_untrained(agent)

    def _run(self, signals: StopSignals) -> None:
        iterations, rows = self._iterations, self.history.rows
        status = RunStatus(self._plan, rows, iterations.training, iterations.evaluation)
        with (
            sinks.opened(self._plan, self._directory, rows) as log,
            console.progress(status) as tick,
        ):
            signals.defer()
            while not iterations.finished:
                iterations.switch_if_due(self._saver.write_replay)
                for _ in iterations.play():
                    self._between_steps(signals)
                    tick()
                row = iterations.finish()
                self._saver.after_iteration()
                divergence.clear(self._directory)  # On another machine, it may have got past.
                log(row)
                console.say(summary(row))

    def _between_steps(self, signals: StopSignals) -> None:
        if signals.received:
            self._saver.save()
            console.say(
                f"{signals.received.name}: saved at step {self._agent.training_steps:,} in "
                f"{self._directory.root}. Run the same command to go on."
            )
            signals.stop()
        self._saver.between_steps()
