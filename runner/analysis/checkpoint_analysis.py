"""The analysis of every checkpoint of one run, cached and written as it goes."""

import dataclasses
import hashlib
import math
import time

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError
from runner.analysis import plasticity, plot, table
from runner.analysis.feature_analysis import Diagnosis, FeatureAnalysis
from runner.analysis.results import Results
from runner.analysis.saved_run import BEFORE_TRAINING, SavedRun
from runner.analysis.states import RANDOM, States
from runner.output import console

_MATRICES_KEPT = 6
_LEAST_FRESH_PLASTICITY = 0.1  # A fifth of the targets' variance.
_PERFECT_FIT = 0.01
_SECONDS_BETWEEN_PLOTS = 60.0


class CheckpointAnalysis:
    def __init__(
        self,
        run: SavedRun,
        states: States,
        results: Results,
        residual_gamma: float | None,
        axis: str,
    ) -> None:
        self._run = run
        self._results = results
        self._axis = axis
        self._states = states.state
        self._num_states = len(states)
        self._states_label = f"{len(states):,}{' random' if states.game == RANDOM else ''} states"
        self._residual_gamma = residual_gamma
        self._features = FeatureAnalysis(run.agent, states, residual_gamma)
        self._initial_weights = run.agent.learner.weights()
        self._diagnoses: dict[int, Diagnosis] = {}  # Without their matrices.
        self._method: Tree | None = None  # Of the plasticity in the table.

    def run(self, every: int, method: plasticity.Method | None) -> list[Tree]:
        """The table of results. A checkpoint analysed earlier stays in it if its file has gone.

        So does plasticity that was measured earlier, unless another `method` is given.
        """
        if method:
            self._results.set_plasticity_method(dataclasses.asdict(method))
        self._method = self._results.plasticity_method()
        iterations = self._choose(every)
        if self._num_states <= self._features.num_features:
            console.warn(
                f"There are {self._num_states} states and {self._features.num_features} features, "
                "so the rank can reach the number of states, where coherence is trivially 1. "
                "Use more states."
            )
        pending = self._take_from_cache(iterations, needs_plasticity=bool(method))
        if not self._diagnoses and not pending:
            raise MissingFileError(f"{self._run.root} has no checkpoint to analyse yet.")
        console.say(
            f"{len(pending)} checkpoint(s) to analyse, and {len(self._diagnoses)} already done."
        )

        fitter = None
        if method and pending:
            fitter = plasticity.Plasticity(self._run.agent, self._states, method)
        started = plotted = time.monotonic()
        done = 0

        def status() -> tuple[float, str]:
            left = (time.monotonic() - started) / done * (len(pending) - done)
            text = f"{done}/{len(pending)} checkpoints, {console.duration(left)} left"
            return done / len(pending), text

        with console.progress(status) as tick:
            for iteration, fingerprint in pending.items():
                keeps_matrix = iteration in iterations[:_MATRICES_KEPT]
                self._analyse(iteration, fingerprint, fitter, keeps_matrix=keeps_matrix)
                self._write_table()
                if keeps_matrix:
                    self._write_features()
                if time.monotonic() - plotted > _SECONDS_BETWEEN_PLOTS:
                    self._write_plot()
                    plotted = time.monotonic()
                done += 1
                tick()
        self._write_table()
        self._write_features()
        self._write_plot()
        self._warn()
        return self._table()

    def _choose(self, every: int) -> list[int]:
        present = self._run.checkpoints
        newest = max(present, default=BEFORE_TRAINING)
        # Results past the newest checkpoint belong to a run that was here before.
        gone = [i for i in self._results.cached_iterations() if i < newest and i not in present]
        first = self._run.first_iteration
        chosen = sorted(
            i for i in [*present, *gone] if i == first or (i > first and (i + 1) % every == 0)
        )
        if kept := [i for i in gone if i in chosen]:
            console.say(
                f"{len(kept)} checkpoint(s) have been deleted, and keep their earlier results."
            )
        if newest > first >= max(chosen, default=first):
            console.warn(
                f"--checkpoint_every={every} picks no trained checkpoint. The newest is {newest}."
            )
        return chosen

    def _take_from_cache(self, iterations: list[int], *, needs_plasticity: bool) -> dict[int, str]:
        """Returns the fingerprints of the checkpoints that the cache cannot answer for."""
        pending = {}
        for place, iteration in enumerate(iterations):
            fingerprint = self._fingerprint(iteration)
            cached_fingerprint, diagnosis = self._results.cached(iteration) or (None, Diagnosis())
            lacks_matrix = (
                place < _MATRICES_KEPT and diagnosis.matrix is None and not diagnosis.problem
            )
            lacks_plasticity = (
                needs_plasticity
                and not diagnosis.problem
                and diagnosis.plasticity.get("method") != self._method
            )
            if fingerprint and (
                fingerprint != cached_fingerprint or lacks_matrix or lacks_plasticity
            ):
                pending[iteration] = fingerprint
            elif cached_fingerprint:
                self._keep(iteration, diagnosis)
                if lacks_matrix:
                    console.warn(
                        f"Iteration {iteration} has been deleted, so features.npy has NaN for it."
                    )
        return pending

    def _fingerprint(self, iteration: int) -> str | None:
        """The checksum of the checkpoint's file, or None if it has gone."""
        if iteration not in self._run.checkpoints:
            return None
        if (path := self._run.checkpoints[iteration]) is None:
            return f"seed {self._run.agent.seed}"
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            return None
        except OSError:
            return "unreadable"

    def _analyse(
        self,
        iteration: int,
        fingerprint: str,
        fitter: plasticity.Plasticity | None,
        *,
        keeps_matrix: bool,
    ) -> None:
        path = self._run.checkpoints[iteration]
        try:
            weights = self._run.read_weights(path) if path else self._initial_weights
        except FileNotFoundError:  # A run that is still training has removed it.
            console.warn(f"{path} has gone, and is left out.")
            return
        except OSError as error:
            diagnosis = Diagnosis(f"its file cannot be read ({error.strerror or error})")
        except DamagedFileError as error:
            diagnosis = Diagnosis(error.message.replace(str(path), "its file").rstrip("."))
        else:
            diagnosis = self._features.diagnose(weights)
            if fitter and not diagnosis.problem:
                measures = fitter.measure(self._run.agent.learner.state.params)
                diagnosis.plasticity = {"method": self._method, "measures": measures}
            elif (cached := self._results.cached(iteration)) and cached[0] == fingerprint:
                diagnosis.plasticity = cached[1].plasticity  # It is redone only for its matrix.
        if not keeps_matrix:
            diagnosis.matrix = None
        self._results.cache(iteration, fingerprint, diagnosis)
        self._keep(iteration, diagnosis)

    def _keep(self, iteration: int, diagnosis: Diagnosis) -> None:
        self._diagnoses[iteration] = dataclasses.replace(diagnosis, matrix=None)
        self._diagnoses = dict(sorted(self._diagnoses.items()))

    def _table(self) -> list[Tree]:
        return table.rows(self._diagnoses, self._run.returns, self._method)

    def _write_table(self) -> None:
        results, rows = self._results, self._table()
        norms = (diagnosis.norms for diagnosis in self._diagnoses.values())
        results.write_rows("norms.npy", (len(rows), self._num_states), np.float64, norms)
        results.write_array("coherence.npy", np.array([row["coherence"] for row in rows]))
        results.write_array("checkpoints.npy", np.array(list(self._diagnoses), np.int64))
        storage.write_text(results.path("diagnostics.csv"), table.as_csv(rows))

    def _write_features(self) -> None:
        iterations = list(self._diagnoses)[:_MATRICES_KEPT]
        matrices = (
            cached[1].matrix if cached else None for cached in map(self._results.cached, iterations)
        )
        shape = (len(iterations), self._num_states, self._features.num_features)
        # Rounding a residual to float32 would change its rank.
        dtype = np.float32 if self._residual_gamma is None else np.float64
        self._results.write_rows("features.npy", shape, dtype, matrices)

    def _write_plot(self) -> None:
        run = self._run
        matrix = (
            "features"
            if self._residual_gamma is None
            else f"TD residuals (gamma {self._residual_gamma:g})"
        )
        title = f"{run.title}: {matrix} of {self._states_label}"
        spectra = {
            i: d.singular_values
            for i, d in self._diagnoses.items()
            if d.singular_values is not None
        }
        returns = run.returns[max(run.first_iteration, 0) :]
        path = self._results.path("diagnostics.png")
        plot.save(path, title, self._table(), returns, spectra, self._axis)

    def _warn(self) -> None:
        for iteration, diagnosis in self._diagnoses.items():
            if diagnosis.problem:
                path = self._run.checkpoints.get(iteration) or f"Iteration {iteration}"
                console.warn(f"{path} gets NaN: {diagnosis.problem}.")
        rows = self._table()
        if any(row.get("plasticity_fresh", 1) < _LEAST_FRESH_PLASTICITY for row in rows):
            console.warn(
                "Even a fresh network hardly fits the random targets, so plasticity says little. "
                "Raise --plasticity_updates, or lower --plasticity_states."
            )
        if rows and all(row.get("target_fit_error", 1) < _PERFECT_FIT for row in rows):
            console.warn(
                "Every checkpoint fits the random targets fully, so plasticity cannot tell them "
                "apart. Lower --plasticity_updates, or raise --plasticity_states."
            )
        for column, explanation in table.CAVEATS.items():
            if count := sum(row.get(column, math.nan) == 1 for row in rows):
                console.warn(f"At {count} of {len(rows)} checkpoints {explanation}.")
