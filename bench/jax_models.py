"""Three of the workloads rewritten for JAX, with the torch module's weights as constants."""

import jax
import jax.numpy as jnp


def to_jax(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return jnp.asarray(tensor.detach().double().numpy(), dtype)


def linear(layer):
    weight, bias = to_jax(layer.weight.T), to_jax(layer.bias)
    return lambda x: x @ weight + bias


def hit(module):
    return lambda x, state: x + state[0] * state[1]


def lstm_step(module):
    ih, hh = linear(module.ih), linear(module.hh)

    def step(x, state):
        h, c = state
        i, f, g, o = jnp.split(ih(x) + hh(h), 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    return step


def lstm_loop(module):
    step = lstm_step(module.cell)

    def body(state, x):
        state = step(x, state)
        return state, state[0]

    def loop(xs, state):
        state, ys = jax.lax.scan(body, state, xs)
        return ys, state

    return loop


MODELS = {"hit": hit, "lstm_step": lstm_step, "lstm_loop": lstm_loop}
