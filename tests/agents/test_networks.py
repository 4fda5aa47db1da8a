import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import agents
from agents.backend import xla
from agents.networks import cpu_gradients, layers
from agents.networks.impala import adaptive_max_pool
from agents.optimizers import create_optimizer
from replay.errors import SettingError

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_same_derivatives(ours, plain, *inputs):
    def derivatives(function):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(normal(*value.shape)), jax.jvp(function, inputs, inputs)

    found, expected = xla.jit_for_one_call(lambda: (derivatives(ours), derivatives(plain)))()
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(4, 2, "SAME"), (4, 2, "VALID"), (6, 3, "SAME"), (3, 2, "SAME")]
)
def test_a_convolution_has_the_derivatives_of_flaxs(size, stride, padding):
    def ours(x, kernel, bias):
        return cpu_gradients.add_bias(cpu_gradients.convolve(x, kernel, stride, padding), bias)

    def plain(x, kernel, bias):
        layer = nn.Conv(5, (size, size), stride, padding)
        return layer.apply({"params": {"kernel": kernel, "bias": bias}}, x)

    assert_same_derivatives(ours, plain, normal(2, 11, 14, 3), normal(size, size, 3, 5), normal(5))


def test_a_large_product_has_the_plain_derivatives():
    assert_same_derivatives(cpu_gradients.matmul, jnp.matmul, normal(3, 2048), normal(2048, 512))


def test_noise_is_factorised_independent_and_off_without_a_key():
    layer, x = layers.NoisyDense(3, 0.5), np.vstack([np.eye(3), np.zeros(3)]).astype(np.float32)
    variables = layer.init(KEY, x)
    params = variables["params"]
    np.testing.assert_allclose(params["kernel_sigma"], 0.5 / 3**0.5)
    quiet = layer.apply(variables, x)
    np.testing.assert_allclose(quiet, x @ params["kernel"] + params["bias"], atol=1e-6)

    noisy = jax.vmap(lambda key: layer.apply(variables, x, rngs={"noise": key}))
    noise = np.array(noisy(jax.random.split(KEY, 4000)) - quiet) * 3**0.5 / 0.5
    outputs, kernels = noise[:, 3], noise[:, :3] - noise[:, 3:]
    inputs = kernels[:, :, 0] / outputs[:, :1]
    np.testing.assert_allclose(kernels[:5], inputs[:5, :, None] * outputs[:5, None], atol=1e-4)
    # sign(z) sqrt|z| has the variance E|z|.
    covariance = np.cov(np.hstack([inputs, outputs]).T)
    np.testing.assert_allclose(covariance, np.eye(6) * (2 / np.pi) ** 0.5, atol=0.05)


@pytest.mark.parametrize("shape", [(288, 32), (576, 64), (9, 4)])
def test_spectral_norm_is_the_largest_singular_value(shape):
    matrix = normal(*shape)
    assert xla.gpu_options().jit(layers.spectral_norm)(matrix) == pytest.approx(
        np.linalg.norm(matrix, 2), rel=0.02
    )


def test_adaptive_pooling_takes_overlapping_windows():
    pooled = adaptive_max_pool(-jnp.arange(121.0).reshape(1, 11, 11, 1), 6)
    starts = np.array([0, 1, 3, 5, 7, 9])
    np.testing.assert_array_equal(pooled[0, ..., 0], -(11 * starts[:, None] + starts))


@pytest.mark.parametrize("multiples", [[1, 2, 3, 4], [0, 1, 2, 3]])
def test_dueling_and_the_cosine_embedding_by_hand(multiples):
    network = agents.MLPNetwork((3,), 1, 5, dueling=True, num_cosines=4, first_cosine=multiples[0])
    states, fractions = normal(2, 6, 1), np.array([[0.1, 0.7], [0.4, 0.9]], np.float32)
    params = jax.tree.map(
        lambda x: normal(*x.shape), jax.eval_shape(network.init, KEY, states, fractions)["params"]
    )

    def dense(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    embedding = dense("embedding", np.cos(np.pi * fractions[..., None] * multiples)).clip(0)
    hidden = dense("dense_0", states[:, None, :, 0] * embedding).clip(0)
    advantages = dense("head", hidden)
    expected = dense("value_head", hidden) + advantages - advantages.mean(-1, keepdims=True)
    output = xla.gpu_options().jit(network.apply)({"params": params}, states, fractions)
    np.testing.assert_allclose(output.outputs, expected.swapaxes(1, 2), atol=1e-4)
    np.testing.assert_allclose(output.features, hidden.mean(1), atol=1e-5)
    np.testing.assert_allclose(output.activations["dense_0"], hidden, atol=1e-5)


def test_the_motion_network_sees_nothing_of_a_still_striped_screen():
    network = agents.MotionNetwork((2,))
    states = np.zeros((1, 8, 8, 4), np.uint8) + np.arange(8, dtype=np.uint8)[:, None, None] * 20
    np.testing.assert_allclose(network.inputs(states), 0, atol=1e-6)
    states[0, 0, 5, 3] = 255
    np.testing.assert_allclose(network.inputs(states)[0, 0, 5] / network.gain, [0, 0, -1, 7 / 8])


def test_bfloat16_computes_nearly_the_same_from_float32_weights():
    states = np.random.default_rng(0).integers(256, size=(2, 20, 20, 4), dtype=np.uint8)
    full, half = (agents.NatureNetwork((3,), 32, compute_dtype=t) for t in ("float32", "bfloat16"))
    variables = xla.jit_for_one_call(half.init)(KEY, states)
    exact, rounded = (
        xla.gpu_options().jit(network.apply)(variables, states) for network in (full, half)
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves((variables, rounded))} == {"float32"}
    assert 1e-5 < np.abs(exact.outputs - rounded.outputs).max() < 0.02


@pytest.mark.parametrize("convolutions", [(32, 8, 4), ((32, 8),), ((32, 8, 0),), ((8, 30, 1),)])
def test_convolutions_that_cannot_be_built(convolutions):
    with pytest.raises(SettingError, match=r"NatureNetwork\.convolutions"):
        network = agents.NatureNetwork((2,), convolutions=convolutions, padding="VALID")
        network.init(KEY, np.zeros((1, 20, 20, 4)))


def steps(optimizer, gradients, weights=1.0):
    params = {"kernel": jnp.full((1, 1), weights), "bias": jnp.full(1, weights)}
    state, taken = optimizer.init(params), []
    for gradient in gradients:
        step, state = optimizer.update(
            jax.tree.map(lambda p, g=gradient: 0 * p + g, params), state, params
        )
        taken.append((step["kernel"].item(), step["bias"].item()))
    return np.array(taken)


@pytest.mark.filterwarnings("error")
def test_tensorflows_centred_rmsprop_by_hand():
    optimizer = create_optimizer("rmsprop", 0.1, 0, 0.9, 0.01, True, initial_mean_square=1.0)
    # The mean square goes 1, 1.3, 1.27, and the mean 0, 0.2, 0.08.
    expected = [-0.2 / (1.3 - 0.04 + 0.01) ** 0.5, 0.1 / (1.27 - 0.0064 + 0.01) ** 0.5]
    np.testing.assert_allclose(steps(optimizer, [2, -1])[:, 0], expected, rtol=1e-5)


def test_a_momentum_that_is_not_applied_is_reported():
    with pytest.warns(UserWarning, match="rmsprop has no momentum"):
        create_optimizer("rmsprop", beta1=0.5)


def test_annealing_clipping_and_weight_decay():
    annealed = create_optimizer("sgd", 1.0, anneal_start=1, anneal_end=3)
    assert steps(annealed, [1] * 5)[:, 0].tolist() == [-1, -1, -0.5, 0, 0]
    clipped = create_optimizer("sgd", 1.0, max_gradient_norm=2**0.5)
    np.testing.assert_allclose(steps(clipped, [9, 0.5])[:, 0], [-1, -0.5], rtol=1e-6)
    assert steps(create_optimizer("sgd", 0.5, weight_decay=0.25), [0], 2.0).tolist() == [[-0.25, 0]]
    with pytest.raises(SettingError, match="anneal_end"):
        create_optimizer(anneal_start=5)


def test_a_gpu_is_asked_for_deterministic_kernels_by_a_name_that_xla_knows(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert xla.gpu_options().jit(jnp.sum)(jnp.ones(3)) == 3
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_deterministic_ops"):
        xla.Compiler(deterministic="neither", tf32=True).jit(jnp.sum)(jnp.ones(3))


@pytest.mark.parametrize("name", ["adam", "radam"])
@pytest.mark.parametrize("count_per", ["layer", "weight"])
def test_separate_counts_change_no_step(name, count_per):
    gradients = [2, -1, 3, 1, -2, 1, 4]
    expected = steps(getattr(optax, name)(0.1, 0.5, 0.9, 1e-3), gradients)
    ours = create_optimizer(name, 0.1, 0.5, 0.9, 1e-3, count_per=count_per)
    np.testing.assert_allclose(steps(ours, gradients), expected, rtol=1e-5)
