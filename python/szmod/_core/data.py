"""The data of `minimize`, and the batches that each step samples from it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from szmod._core.arrays import Array, check_dense
from szmod._core.requests import Sample
from szmod._core.validation import format_value
from szmod_ext import get_ops

# Batches for many steps are gathered at once, up to these limits.
MAX_PREFETCH_STEPS, MAX_PREFETCH_BYTES = 64, 2**17


class Data:
    """One array, or a tuple of arrays with equally many rows."""

    def __init__(self, data: Any, batch_size: int, as_numpy: bool) -> None:
        self.is_tuple = isinstance(data, tuple)
        self.arrays = [_to_array(part, as_numpy) for part in (data if self.is_tuple else (data,))]
        lengths = [len(array) if array.ndim else 0 for array in self.arrays]
        if len(set(lengths)) != 1 or not 1 <= lengths[0] <= 2**31:
            raise ValueError(
                "data must be an array, or a tuple of arrays with equally many rows (1 to 2^31), "
                f"got shapes {[tuple(array.shape) for array in self.arrays]}"
            )
        self.row_count = lengths[0]
        self.batch_size = min(batch_size, self.row_count)
        self.all_rows = tuple(self.arrays) if self.is_tuple else self.arrays[0]


class BatchSampler:
    """Three batches a step, sampled with replacement; all rows if the batch size covers them."""

    def __init__(self, data: Data | None, seed: int) -> None:
        self.data, self.seed = data, seed
        self._first_step = 0
        self._samples: list[Sample] = []

    def get_samples(self, step: int) -> list[Sample]:
        data = self.data
        if data is None or data.batch_size == data.row_count:
            return [()] if data is None else [(data.all_rows,)] * 3
        index = 3 * (step - self._first_step)
        if not 0 <= index < len(self._samples):
            row_bytes = sum(array.nbytes for array in data.arrays) // data.row_count
            step_count = 1 + MAX_PREFETCH_BYTES // (1 + 3 * data.batch_size * row_bytes)
            shape = min(step_count, MAX_PREFETCH_STEPS), 3 * data.batch_size
            rows = torch.empty(shape, dtype=torch.int64, device="cpu")
            get_ops(rows.device).draw_rows(rows, data.row_count, self.seed, step)
            self._samples = []  # frees the old batches first
            parts = [_gather(array, rows.view(-1, data.batch_size)) for array in data.arrays]
            batches = zip(*parts, strict=True) if data.is_tuple else parts[0]
            self._samples, self._first_step, index = [(batch,) for batch in batches], step, 0
        return self._samples[index : index + 3]


def _gather(array: Array, rows: Tensor) -> Any:
    if not isinstance(array, Tensor):
        return array[rows.numpy()]
    gathered = array.index_select(0, rows.view(-1).to(array.device, non_blocking=True))
    return gathered.unflatten(0, rows.shape).unbind()


def _to_array(part: Any, as_numpy: bool) -> Array:
    if isinstance(part, Tensor):
        check_dense("data", part)
        return part.detach().resolve_neg()
    if isinstance(part, np.ndarray):
        return part
    error = TypeError(f"data must be an array or a tuple of arrays, got {format_value(part)}")
    if not isinstance(part, list) and not hasattr(part, "__array__"):
        raise error
    try:
        return np.asarray(part) if as_numpy else torch.from_numpy(np.array(part))
    except (TypeError, ValueError) as cause:
        raise error from cause
