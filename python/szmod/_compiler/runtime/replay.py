"""Runs a tape's entries again with other inputs, batched by vmap."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from szmod._compiler.tracing.tape import Entry, LiftedScalar, Tape, ValueRef
from szmod._compiler.tracing.transfers import copy_to_device
from szmod._torch_compat import apply_vmap

aten = torch.ops.aten

# Chunks that fit in the cache are fastest, but each has Python overhead.
CHUNK_ELEMENTS, CHUNK_ROWS, MAX_CHUNK_ELEMENTS = 2**20, 64, 2**24
# These accept host operands beside device tensors, and would block while copying them.
_UPLOADING_OPS = {"index", "index_put", "where"}


def replay_entry(tape: Tape, entry: Entry, overrides: dict[int, Tensor]) -> list[Tensor]:
    """The results of `entry`, with `overrides` replacing the recorded values by ID."""

    def resolve_argument(item: ValueRef | LiftedScalar) -> Any:
        if isinstance(item, LiftedScalar):
            return tape.get_scalar(item)
        tensor = overrides.get(item.value_id, tape.values[item.value_id])
        if entry.name in _UPLOADING_OPS:
            return copy_to_device(tensor, tape.values[entry.result_ids[0]].device)
        return tensor

    args, kwargs = entry.resolve_arguments(resolve_argument)
    # The overrides may have other strides than the recorded values.
    kwargs.pop("memory_format", None)
    op = aten.reshape.default if entry.op is aten.view.default else entry.op
    result = op(*args, **kwargs)
    return [result] if isinstance(result, Tensor) else [t for t in result if t is not None]


class Replay:
    """Runs those of `entries` that compute the losses from the values in `available_ids`."""

    def __init__(self, tape: Tape, entries: list[Entry], available_ids: Container[int]) -> None:
        self.tape, self.device = tape, tape.values[0].device
        needed_ids, self.entries = set(tape.output_ids), list[Entry]()
        for entry in reversed(entries):
            if any(i in needed_ids and i not in available_ids for i in entry.result_ids):
                needed_ids = needed_ids.difference(entry.result_ids).union(entry.input_ids)
                self.entries.insert(0, entry)
        self.input_ids = sorted(i for i in needed_ids if i in available_ids)
        self._last_uses = {
            value_id: entry_index
            for entry_index, entry in enumerate(self.entries)
            for value_id in entry.input_ids
        }
        batched_ids = [*self.input_ids, *(i for entry in self.entries for i in entry.result_ids)]
        max_size = max([1, *(tape.values[value_id].numel() for value_id in batched_ids)])
        self.chunk_size = max(
            CHUNK_ELEMENTS // max_size, min(CHUNK_ROWS, MAX_CHUNK_ELEMENTS // max_size), 2
        )

    def evaluate_batch(self, *batches: Tensor) -> Tensor:
        """Rows x M in float64, from a batch for each value in `input_ids`."""
        with torch.autocast(self.device.type, enabled=False):
            if not batches:
                return self._compute_losses()[None]
            return apply_vmap(self._compute_losses, *batches)

    def _compute_losses(self, *inputs: Tensor) -> Tensor:
        tape, live_values = self.tape, dict(zip(self.input_ids, inputs, strict=True))
        for entry_index, entry in enumerate(self.entries):
            results = replay_entry(tape, entry, live_values)
            for value_id, result in zip(entry.result_ids, results, strict=False):
                live_values[value_id] = result.to(tape.values[value_id].dtype)
            for value_id in entry.input_ids:
                if self._last_uses[value_id] == entry_index and value_id not in tape.output_ids:
                    live_values.pop(value_id, None)
        losses = (live_values.get(i, tape.values[i]).reshape(-1) for i in tape.output_ids)
        return torch.cat([copy_to_device(loss, self.device).double() for loss in losses])
