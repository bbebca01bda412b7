"""Reference implementations of the paper's step, in torch and in JAX."""

import torch

ALPHA, GAMMA, SMOOTHING = 0.05, 1e-3, 1e-4


def project_simplex(v):
    # The threshold is the largest of the running means, which needs no search.
    ranks = torch.arange(1, v.shape[-1] + 1, device=v.device)
    return (
        v - ((v.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    ).clamp(min=0)


def run_torch_step(x, weights, first, second, third, rate=ALPHA):
    weights = project_simplex(weights - GAMMA * (first @ (weights @ second)))
    return x.addmv_(third.T, weights, alpha=-rate), weights


def make_vmap_run(objective, steps, batch_size, rate=ALPHA, use_graphs=False):
    """Returns `run(x, data)`. `use_graphs` compiles its step and replays it as a CUDA graph."""
    # Mapping over the samples too shares the work that does not depend on them.
    batched_objective = torch.vmap(torch.vmap(objective, (0, None)), (None, 0))

    def step(x, weights, offsets, batches):
        values = batched_objective(x + offsets, batches)
        jacobians = (values[:, 1:] - values[:, :1]).mT / SMOOTHING
        return run_torch_step(x.clone(), weights, *jacobians, rate)

    if use_graphs:
        # After eight variants of one function, torch would silently stop compiling it.
        torch.compiler.reset()
        step = torch.compile(step, mode="reduce-overhead", dynamic=False)

    @torch.no_grad()
    def run(x, data):
        objective_count = len(objective(x, data[:batch_size]))
        state = x, x.new_full((objective_count,), 1 / objective_count)
        offsets = torch.cat([x.new_zeros(1, len(x)), torch.diag(torch.full_like(x, SMOOTHING))])
        for rows in torch.randint(len(data), (steps, 3, batch_size), device=x.device):
            state = step(*state, offsets, data[rows])
            if use_graphs:  # the next replay overwrites the results
                state = [tensor.clone() for tensor in state]
        return state

    return run


def make_jax_run(objective, objective_count, steps, batch_size, rate=ALPHA):
    """Returns a jitted function of (x, data), where x has a leading dimension of runs."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def run(x, key, data):
        offsets = SMOOTHING * jnp.eye(len(x) + 1, len(x), k=-1, dtype=x.dtype)

        def compute_jacobian(x, z):
            values = jax.vmap(objective, (0, None))(x + offsets, z)
            return (values[1:] - values[0]).T / SMOOTHING

        def step(carry, rows):
            x, weights = carry
            # Mapping over the samples lets XLA share the work that does not depend on them.
            first, second, third = jax.vmap(compute_jacobian, (None, 0))(x, data[rows])
            unprojected = weights - GAMMA * first @ (weights @ second)
            means = (jnp.cumsum(-jnp.sort(-unprojected)) - 1) / jnp.arange(1, objective_count + 1)
            weights = jnp.maximum(unprojected - means.max(), 0)
            return (x - rate * weights @ third, weights), None

        rows = jax.random.randint(key, (steps, 3, batch_size), 0, len(data))
        return jax.lax.scan(
            step, (x, jnp.full(objective_count, 1 / objective_count, x.dtype)), rows
        )[0]

    def run_all(x, data):
        keys = jax.random.split(jax.random.key(0), len(x))
        if len(x) == 1:
            return run(x[0], keys[0], data)
        return jax.vmap(run, (0, 0, None))(x, keys, data)

    return jax.jit(run_all)
