"""Inverts constant index tensors, so that a probe visits only the rows that gather its element.

The fanout of an index tensor is an upper bound on how often it refers to any one element.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from szmod._compiler.tracing.tape import Tape

aten = torch.ops.aten

_GATHER_OPS = (aten.index.Tensor, aten.index_select.default)
# Beyond these limits, an inverse table saves too little over a loop through all rows.
MAX_INDICES_PER_ROW, MIN_ROWS_PER_FANOUT = 8, 8


def find_fanouts(tape: Tape) -> dict[int, int]:
    """The fanout of each invertible index tensor, by value ID. It synchronizes to read them."""
    fanouts: dict[int, int] = {}
    for entry in tape.entries:
        if entry.op not in _GATHER_OPS or not tape.depends_on_parameters(entry.input_ids[0]):
            continue
        indices = tape.values[value_id := entry.input_ids[-1]]
        row_count = len(indices) if indices.ndim else 0
        if (
            not tape.dependency_masks[value_id]
            and 0 < indices.numel() <= MAX_INDICES_PER_ROW * row_count
            and indices.min() >= 0
        ):
            # Rounding up to a power of two lets most changes of the indices reuse the build.
            max_count = int(indices.reshape(-1).bincount().max())
            fanout = max(2, 1 << (max_count - 1).bit_length())
            if MIN_ROWS_PER_FANOUT * fanout <= row_count:
                fanouts[value_id] = fanout
    return fanouts


def is_within_fanout(indices: Tensor, fanout: int) -> Tensor:
    """A 0-d boolean: whether no index is negative or occurs more than `fanout` times."""
    ordered = indices.reshape(-1).sort().values
    return (ordered[0] >= 0) & (ordered[fanout:] != ordered[:-fanout]).all()


def build_inverse_table(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Elements x fanout: the rows of `indices` that refer to each, padded with the row count.

    The table is incomplete unless `is_within_fanout` holds. This function does not synchronize.
    """
    (element_count, fanout), row_count, device = shape, len(indices), indices.device
    rows = torch.arange(row_count, device=device)[:, None]
    pairs = (indices.reshape(row_count, -1).long() * row_count + rows).reshape(-1).sort().values
    elements = pairs // row_count
    # Duplicate pairs share a column. Removing them with unique() would synchronize.
    ranks = (pairs != pairs.roll(1)).cumsum(0)
    columns = (ranks - ranks[torch.searchsorted(elements, elements)]).clamp(max=fanout - 1)
    table = torch.full((element_count, fanout), row_count, device=device)
    return table.index_put_((elements.clamp(min=0), columns), pairs % row_count)
