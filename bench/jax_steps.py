"""Three of `step_jobs.py` in JAX and optax: the same sizes and arithmetic, but other random numbers."""

import math
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.step_jobs import BATCHES


def f32(x):
    return jnp.asarray(x, jnp.float32)


def uniform(rng, fan_in, *shape):
    return f32(rng.uniform(-1, 1, shape) / math.sqrt(fan_in))


def init_mlp(rng, *sizes):
    return [(uniform(rng, a, a, b), uniform(rng, a, b)) for a, b in pairwise(sizes)]


def mlp(layers, x, act=jax.nn.relu):
    for w, b in layers[:-1]:
        x = act(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def trainer(loss_fn, params, tx, batches):
    """As in torch, a step returns the loss and a copy of the first layer's weights."""

    @partial(jax.jit, donate_argnums=0)
    def train_step(state, *batch):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, opt_state), (loss, jnp.copy(params[0][0]))

    state = (params, tx.init(params))

    def step(i):
        nonlocal state
        state, out = train_step(state, *batches[i % BATCHES])
        return jax.block_until_ready(out)

    return step


def mlp_adamw():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(BATCHES, 36, 21))
    ys = (xs @ rng.normal(size=(21, 7)) + rng.normal(size=(BATCHES, 36, 7))).argmax(-1)
    schedule = optax.cosine_decay_schedule(3e-3, 20_000, alpha=1e-4 / 3e-3)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.01))

    def loss_fn(params, x, y):
        labels = optax.smooth_labels(jax.nn.one_hot(y, 7), 0.1)
        return optax.softmax_cross_entropy(mlp(params, x), labels).mean()

    batches = [(f32(x), jnp.asarray(y)) for x, y in zip(xs, ys, strict=True)]
    return trainer(loss_fn, init_mlp(rng, 21, 50, 50, 7), tx, batches)


def pinn_burgers():
    rng = np.random.default_rng(0)
    x0 = jnp.linspace(-1, 1, 25)[:, None]
    initial, u0 = jnp.concatenate([x0, jnp.zeros_like(x0)], 1), -jnp.sin(math.pi * x0)

    def loss_fn(params, x, t):  # reverse mode throughout, as in torch
        def first(x):
            u, pull = jax.vjp(lambda x, t: mlp(params, jnp.concatenate([x, t], 1), jnp.tanh), x, t)
            u_x, u_t = pull(jnp.ones_like(u))
            return u_x.sum(), (u, u_x, u_t)

        u_xx, (u, u_x, u_t) = jax.grad(first, has_aux=True)(x)
        residual = u_t + u * u_x - 0.01 / math.pi * u_xx
        return (residual**2).mean() + ((mlp(params, initial, jnp.tanh) - u0) ** 2).mean()

    batches = [(f32(rng.uniform(-1, 1, (100, 1))), f32(rng.uniform(0, 1, (100, 1)))) for _ in range(BATCHES)]
    return trainer(loss_fn, init_mlp(rng, 2, 20, 20, 20, 1), optax.adam(1e-3), batches)


def per_sample_grads():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(BATCHES, 22, 19))
    ys = (xs @ rng.normal(size=(19, 5))).argmax(-1)
    batches = [(f32(x), jnp.asarray(y)) for x, y in zip(xs, ys, strict=True)]
    params = init_mlp(rng, 19, 30, 5)
    tx = optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(0.02, momentum=0.9))

    def sample_loss(params, x, y):
        return -jax.nn.log_softmax(mlp(params, x, jnp.tanh))[y]

    @partial(jax.jit, donate_argnums=0)
    def train_step(state, x, y):
        params, opt_state, key = state
        losses, grads = jax.vmap(jax.value_and_grad(sample_loss), (None, 0, 0))(params, x, y)
        leaves, tree = jax.tree.flatten(grads)
        norms = jnp.linalg.norm(jnp.concatenate([g.reshape(len(x), -1) for g in leaves], 1), axis=1)
        scale = jnp.minimum(1.0 / (norms + 1e-6), 1.0)
        key, *keys = jax.random.split(key, len(leaves) + 1)
        noisy = [
            (jnp.einsum("b,b...->...", scale, g) + 0.5 * jax.random.normal(k, g.shape[1:])) / len(x)
            for g, k in zip(leaves, keys, strict=True)
        ]
        updates, opt_state = tx.update(tree.unflatten(noisy), opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, key), (losses.mean(), jnp.copy(params[0][0]))

    state = (params, tx.init(params), jax.random.PRNGKey(0))

    def step(i):
        nonlocal state
        state, out = train_step(state, *batches[i % BATCHES])
        return jax.block_until_ready(out)

    return step


TWINS = {twin.__name__: twin for twin in (mlp_adamw, pinn_burgers, per_sample_grads)}
