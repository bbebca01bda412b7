"""Optimized GPU peers: closed-form finite differences, so that a sweep has the same cost as in
szmod, in JAX and in torch.compile with CUDA graphs.

`compute_jacobians(x, batches)` takes runs x d, and three batches of runs x rows x d. For each batch
it returns the three rows of the Jacobian, as runs x d.
"""

import math

import torch
from peers import GAMMA, SMOOTHING

STEPS_PER_GRAPH = 50


def make_quadratic_jacobian(xp, matrix):
    curvature = SMOOTHING * xp.diagonal(matrix) / 2

    def compute_jacobians(x, batches):
        product = x @ matrix + curvature
        means = [z.mean(1) for z in batches]
        return [(product - mean, 2 * product - 3 * mean, product - 2 * mean) for mean in means]

    return compute_jacobians


def make_chain_jacobian(xp, size):
    """For `objectives.make_chain` with a batch of one row."""

    def compute_rosenbrock(p, q):
        return 100 * (q - p * p) ** 2 + (1 - p) ** 2

    def compute_rastrigin(y):
        return y * y - 10 * xp.cos(2 * math.pi * y)

    def compute_jacobian(y):
        perturbed, zero = y + SMOOTHING, xp.zeros_like(y[:, :1])
        base = compute_rosenbrock(y[:, :-1], y[:, 1:])
        left_deltas = xp.concatenate(
            [compute_rosenbrock(perturbed[:, :-1], y[:, 1:]) - base, zero], 1
        )
        right_deltas = xp.concatenate(
            [zero, compute_rosenbrock(y[:, :-1], perturbed[:, 1:]) - base], 1
        )
        mean_square = ((y + 0.1) ** 2).mean(1)[:, None]
        mean_square_delta = ((perturbed + 0.1) ** 2 - (y + 0.1) ** 2) / size
        return (
            (left_deltas + right_deltas) * (1 / (size - 1) / SMOOTHING),
            (compute_rastrigin(perturbed) - compute_rastrigin(y)) * (1 / size / SMOOTHING),
            (xp.exp(-mean_square) - xp.exp(-mean_square - mean_square_delta)) * (1 / SMOOTHING),
        )

    return lambda x, batches: [compute_jacobian(x - z[:, 0]) for z in batches]


def run_step(xp, compute_jacobians, rate, x, weights, data, rows):
    """`weights` is three columns of runs x 1, and `rows` is 3 x runs x batch."""

    def combine_gradients(jacobian, weights):
        return sum(weight * row for weight, row in zip(weights, jacobian, strict=True))

    first, second, third = compute_jacobians(x, [data[rows[sample]] for sample in range(3)])
    gradient = combine_gradients(second, weights)
    a, b, c = (
        w - GAMMA * (row * gradient).sum(1)[:, None] for w, row in zip(weights, first, strict=True)
    )
    # The projection of three numbers needs no sort.
    high, low = xp.maximum(a, xp.maximum(b, c)), xp.minimum(a, xp.minimum(b, c))
    shift = xp.maximum(high - 1, xp.maximum((a + b + c - low - 1) / 2, (a + b + c - 1) / 3))
    weights = [xp.clip(value - shift, 0, None) for value in (a, b, c)]
    return x - rate * combine_gradients(third, weights), weights


def make_jax_run(compute_jacobians, rate, x, data, batch_size, steps):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def run(x, data):
        def step(state, rows):
            return run_step(jnp, compute_jacobians, rate, *state, data, rows), None

        shape = steps, 3, len(x), batch_size
        rows = jax.random.randint(jax.random.key(0), shape, 0, len(data), jnp.int32)
        weights = [jnp.full((len(x), 1), 1 / 3, x.dtype)] * 3
        return jax.lax.scan(step, (x, weights), rows, unroll=5)[0][0]

    return lambda: jax.block_until_ready(run(x, data))


def make_graph_run(compute_jacobians, rate, x, data, batch_size, steps):
    """One graph holds many steps, so that the host is not the limit."""
    step = torch.compile(
        lambda *arguments: run_step(torch, compute_jacobians, rate, *arguments), dynamic=False
    )
    state = [x.clone(), *(x.new_full((len(x), 1), 1 / 3) for _ in range(3))]

    def run_steps():
        x, *weights = state
        shape = STEPS_PER_GRAPH, 3, len(x), batch_size
        # Equal alignment for all steps lets them share one compiled kernel, with no copy.
        index_count = math.prod(shape[1:])
        sampled_indices = torch.randint(
            len(data),
            (shape[0], index_count + -index_count % 4),
            device=x.device,
            dtype=torch.int32,
        )
        for rows in sampled_indices:
            x, weights = step(x, weights, data, rows[:index_count].view(shape[1:]))
        torch._foreach_copy_(state, [x, *weights])

    torch.compiler.reset()
    run_steps()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_steps()

    def run():
        state[0].copy_(x)
        for _ in range(steps // STEPS_PER_GRAPH):
            graph.replay()
        return state[0]

    # The graph stores only addresses, so keep the captured tensors alive.
    run.keep_alive = run_steps
    return run
