"""One gradient step: it augments a batch, joins the losses, and applies the optimizer."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from agents.auxiliary.module import AuxiliaryModule, LossContext, Steps
from agents.backend.convolutions import in_fast_layout
from agents.core import contract
from agents.core.algorithm import Algorithm
from agents.networks import bound
from agents.networks.bound import AUXILIARY
from agents.protocols import LearnerState
from agents.stores.window import Window
from replay.errors import SettingError

# Far from the small numbers that splitting the same key in a loss folds in.
_ONLINE_NOISE, _TARGET_NOISE = 2**31 - 1, 2**31 - 2
_INPUT_KEY, _AUXILIARY_KEYS = 2**30 - 1, 2**30
_NEXT_STATES_KEY, _WINDOW_KEYS = 2**29 - 1, 2**29


class Sample(NamedTuple):
    """All that one gradient step learns from."""

    batch: Any  # What the algorithm's `batch` made of the window.
    weights: Any  # [B]: importance weights.
    window: Window | None = None  # For auxiliary losses that look ahead.
    updates: Any = 0  # int32: the updates before this one.


class Losses(NamedTuple):
    per_sample: Any  # [B], before importance weights.
    metrics: dict[str, Any]  # Scalars, "loss" among them.
    statistics: Any = None  # The running statistics after the loss's passes.


class Target(NamedTuple):
    """A target network with weights of its own."""

    tau: float | None = None  # How far it moves after each update. None is for periodic copies.
    acts: bool = False  # It chooses the actions, in place of the online network.


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    algorithm: Algorithm
    networks: bound.Networks
    optimizer: optax.GradientTransformation
    target: Target | None  # Without one, the online network stands in.
    frozen: Collection[str] = ()  # The layers that nothing changes.

    def acting_params(self, state: LearnerState) -> Any:
        return state.target_params if self.target and self.target.acts else state.params

    def gradient_step(self, state: LearnerState, sample: Sample) -> tuple[LearnerState, Losses]:
        key, loss_key = jax.random.split(state.key)
        arguments = (state.params, state.target_params, sample, loss_key)
        traced = jax.make_jaxpr(jax.grad(self.objective, has_aux=True), return_shape=True)
        gradients, losses = in_fast_layout(*traced(*arguments), *arguments)
        steps, optimizer_state = self.optimizer.update(
            gradients, state.optimizer_state, state.params
        )
        params = bound.with_statistics(optax.apply_updates(state.params, steps), losses.statistics)
        params = self.keeping_frozen(params, state.params)
        target_params = state.target_params
        if self.target and self.target.tau:
            target_params = optax.incremental_update(params, target_params, self.target.tau)
        return LearnerState(params, target_params, optimizer_state, key), Losses(*losses[:2])

    def objective(
        self, params: Any, target_params: Any, sample: Sample, key: jax.Array
    ) -> tuple[jax.Array, Losses]:
        """The scalar that is minimised, and its parts.

        Each loss has a random key of its own, and all see the same augmented states.
        """
        params = self.keeping_frozen(params, jax.lax.stop_gradient(params))
        target_params = target_params if self.target else jax.lax.stop_gradient(params)
        online = bound.bind(
            self.networks, params, jax.random.fold_in(key, _ONLINE_NOISE), train=True
        )
        target = bound.bind(self.networks, target_params, jax.random.fold_in(key, _TARGET_NOISE))
        context, size = self._context(online, target, sample, key), len(sample.weights)
        loss, auxiliaries = self.algorithm.losses()

        output = loss(*context[:3], key)
        contract.require_loss_output(output, contract.name_of(loss), size)
        batch_term, metrics = output.batch_term, dict(output.metrics)
        for index, auxiliary in enumerate(auxiliaries):
            own_key = jax.random.fold_in(key, _AUXILIARY_KEYS + index)
            name = contract.name_of(auxiliary)
            if is_module := isinstance(auxiliary, AuxiliaryModule):
                variables = {"params": params.get(AUXILIARY, {}).get(name.lower(), {})}
                terms: Any = auxiliary.apply(variables, context._replace(key=own_key))
            else:
                terms = auxiliary(*context[:3], own_key)
            contract.require_scalars(terms, name, metrics, or_size=size if is_module else None)
            batch_term += sum(
                jnp.mean(sample.weights * t) if jnp.ndim(t) else t for t in terms.values()
            )
            metrics |= {label: jnp.mean(t) if jnp.ndim(t) else t for label, t in terms.items()}
        total = jnp.mean(sample.weights * output.per_sample) + batch_term
        return total, Losses(output.per_sample, metrics | {"loss": total}, online.statistics())

    def auxiliary_weights(self, params: Any, sample: Sample, key: jax.Array) -> dict[str, Any]:
        """The initial weights of the auxiliary losses that have any, by name."""
        network = bound.bind(self.networks, params)
        context, found = self._context(network, network, sample, key), dict[str, Any]()
        for index, (name, module) in enumerate(modules_among(self.algorithm.losses()[1]).items()):
            variables = module.init(jax.random.fold_in(key, index), context)
            contract.require_variables(variables, contract.name_of(module), ["params"])
            found |= {name: variables["params"]} if variables else {}
        return found

    def keeping_frozen(self, params: Any, frozen: Any) -> Any:
        """`params`, except that the frozen layers come from `frozen`."""
        return {name: frozen[name] if name in self.frozen else params[name] for name in params}

    def _context(self, online: Any, target: Any, sample: Sample, key: jax.Array) -> LossContext:
        algorithm, (batch, _, window, updates) = self.algorithm, sample
        ahead = steps_ahead(algorithm.losses()[1])

        def inputs(states: Any) -> Any:
            """Given states alone, IQN's network gets random quantile fractions."""
            return algorithm.network_inputs(states, jax.random.fold_in(key, _INPUT_KEY))

        def augmented(states: Any, number: int) -> Any:
            return algorithm.augment(states, jax.random.fold_in(key, number))

        for name, number in (("states", _WINDOW_KEYS), ("next_states", _NEXT_STATES_KEY)):
            if name in getattr(batch, "_fields", ()):
                batch = batch._replace(**{name: augmented(getattr(batch, name), number)})

        @functools.cache
        def states(steps: int) -> Any:
            if window is None or not 0 <= steps <= ahead:
                raise SettingError(
                    f"An auxiliary loss asks for the states after {steps} steps, and the most "
                    f"that any num_steps() returns is {ahead}."
                )
            return augmented(window.states(steps), _WINDOW_KEYS + steps) if steps else batch.states

        steps: Any = None
        if window is not None:
            columns = (window.steps.action, window.steps.reward, window.valid, window.continues)
            steps = Steps(states, *jax.tree.map(lambda column: column[:, :ahead], columns))
        action = algorithm.spaces.action
        networks = online.given_states(inputs), target.given_states(inputs)
        return LossContext(
            *networks, batch, steps, key, jnp.int32(updates), getattr(action, "n", 0)
        )


def modules_among(auxiliaries: Iterable[Callable[..., Any]]) -> dict[str, AuxiliaryModule]:
    """The auxiliary losses that are modules, by the names that their weights have."""
    modules = [each for each in auxiliaries if isinstance(each, AuxiliaryModule)]
    by_name = {contract.name_of(module).lower(): module for module in modules}
    if len(by_name) < len(modules):
        raise SettingError("Two auxiliary losses are of one class, and would share weights.")
    return by_name


def steps_ahead(auxiliaries: Iterable[Callable[..., Any]]) -> int:
    """The length of the window that these auxiliary losses need, or 0."""
    return max((module.num_steps() for module in modules_among(auxiliaries).values()), default=0)
