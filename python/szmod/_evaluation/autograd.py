"""Exact Jacobians, for first-order baselines."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from szmod._core.variables import Variables
from szmod._torch_compat import apply_vmap, copy_tensors

# Backward passes are mapped over this many losses at once. Fewer gain nothing; more take memory.
MIN_MAPPED_ROWS, MAX_MAPPED_ROWS = 4, 128


@contextmanager
def track_gradients(variables: Variables) -> Iterator[None]:
    untracked = [tensor for tensor in variables.parameter_tensors if not tensor.requires_grad]
    try:
        with torch.enable_grad():
            for tensor in untracked:
                tensor.requires_grad_()
            yield
    finally:
        for tensor in untracked:
            tensor.requires_grad_(False)


def compute_exact_jacobian(losses: Tensor, variables: Variables) -> Tensor:
    count = len(losses)
    seeds = torch.eye(count, dtype=losses.dtype, device=losses.device)
    jacobian = seeds.new_empty(count, variables.size, dtype=variables.jacobian_dtype)

    def compute_gradients(seed: Tensor) -> list[Tensor]:
        parts = torch.autograd.grad(
            losses, variables.parameter_tensors, seed, retain_graph=True, materialize_grads=True
        )
        dense = (part.to_dense() if part.is_sparse else part for part in parts)
        return list(itertools.starmap(variables.flatten, enumerate(dense)))

    def fill_rows(compute: Callable[[Tensor], list[Tensor]], rows: Iterable[int | slice]) -> None:
        for row in rows:
            copy_tensors(variables.split(jacobian[row]), compute(seeds[row]))

    if count >= MIN_MAPPED_ROWS:
        chunks = (slice(i, i + MAX_MAPPED_ROWS) for i in range(0, count, MAX_MAPPED_ROWS))
        with suppress(RuntimeError):  # not every backward pass can be mapped
            fill_rows(partial(apply_vmap, compute_gradients), chunks)
            return jacobian
    fill_rows(compute_gradients, range(count))
    return jacobian
