"""The features of one checkpoint on a fixed set of states, and their measures."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.backend import xla
from agents.base_agent import BaseAgent
from replay.disk.storage import Tree
from runner.analysis import measures
from runner.analysis.states import States

_NEARLY_ONE = 0.999


@dataclasses.dataclass
class Diagnosis:
    """One checkpoint's results. With a `problem`, it has no others."""

    problem: str | None = None
    measures: dict[str, float] = dataclasses.field(default_factory=dict)
    caveats: dict[str, int] = dataclasses.field(default_factory=dict)  # 1 where one applies.
    norms: np.ndarray | None = None  # [n]
    singular_values: np.ndarray | None = None  # [min(n, d)]
    greedy_actions: np.ndarray | None = None  # [n]
    matrix: np.ndarray | None = None  # [n, d]
    plasticity: Tree = dataclasses.field(default_factory=dict)  # Its "method" and "measures".


class FeatureAnalysis:
    def __init__(self, agent: BaseAgent, states: States, residual_gamma: float | None) -> None:
        self._agent = agent
        self._states = states
        self._residual_gamma = residual_gamma
        self._forward = xla.jit(self._summarise)
        features, *_ = jax.eval_shape(self._summarise, agent.learner.state.params, states.state[:1])
        self.num_features: int = features.shape[1]

    def diagnose(self, weights: Tree) -> Diagnosis:
        self._agent.learner.load_weights(weights)
        features, q_values, activity = self._run(self._states.state)
        next_features, _, _ = self._run(self._states.next_state)
        non_terminal = self._states.terminal == 0
        if not (np.isfinite(features).all() and np.isfinite(next_features[non_terminal]).all()):
            return Diagnosis("its features are NaN or infinite")
        if not np.isfinite(q_values).all():
            return Diagnosis("its action values are NaN or infinite")

        matrix = features
        if self._residual_gamma is not None:
            matrix = measures.residual_features(
                features, next_features, ~non_terminal, self._residual_gamma
            )
        spectrum = measures.Spectrum(matrix)
        values = spectrum.measures() | measures.dormancy(activity)
        values["co_adaptation"] = (
            measures.co_adaptation(features[non_terminal], next_features[non_terminal])
            if non_terminal.any()
            else math.nan
        )
        actions = q_values.argmax(axis=-1)
        caveats = _caveats(spectrum, features)
        return Diagnosis(
            None, values, caveats, spectrum.norms, spectrum.singular_values, actions, matrix
        )

    def _run(self, states: np.ndarray) -> Any:
        return xla.in_chunks(self._forward, self._agent.learner.state.params, states)

    def _summarise(
        self, params: Any, states: jax.Array
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """Features [B, d], action values [B, A], and each layer's total |activation| [1, U]."""
        output = self._agent.forward(params, states)
        activity = {
            layer: jnp.abs(values).reshape(-1, values.shape[-1]).sum(axis=0, keepdims=True)
            for layer, values in output.activations.items()
        }
        return output.features, self._agent.q_values(output.outputs), activity


def _caveats(spectrum: measures.Spectrum, features: np.ndarray) -> dict[str, int]:
    # An error of one float32 epsilon in every feature moves no singular value further than this.
    rounding = np.finfo(np.float32).eps * np.linalg.norm(features.astype(np.float64))
    smallest_counted = spectrum.singular_values[spectrum.rank - 1]
    collapsed = smallest_counted < measures.RANK_THRESHOLD
    return {
        "rank_counts_rounding": int(not collapsed and smallest_counted <= rounding),
        "one_state_dominates": int(not collapsed and spectrum.norms.max() > _NEARLY_ONE),
        "collapsed": int(collapsed),
    }
