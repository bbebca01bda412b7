"""Splits the variables into the partitions that the objective treats differently."""

import itertools
import math
from collections.abc import Iterator, Sequence

from szmod._compiler.ir.expressions import Load
from szmod._compiler.ir.nodes import Input, Node
from szmod._compiler.ir.propagation import BaseValues, Partition, build_definition
from szmod._compiler.ir.views import Reshaped, Strided

MAX_SPLIT_POINTS = 24


def partition_variables(
    variables: Input, nodes: Sequence[Node], offsets: Sequence[int]
) -> list[Partition]:
    """`nodes` are in topological order, and `offsets` are the boundaries of the parameters."""
    windows = set(_find_windows(variables, nodes))
    split_points = set(offsets)
    # Windows that partly overlap, such as x[1:] and x[:-1], belong to one partition.
    spans = {(w.start, w.start + w.size) for w in windows}
    nested_or_disjoint = [
        (a, b) for a, b in spans if not any(a < c < b < d or c < a < d < b for c, d in spans)
    ]
    if (
        len(new_points := {*itertools.chain(*nested_or_disjoint)} - split_points)
        <= MAX_SPLIT_POINTS
    ):
        split_points |= new_points
    return [
        _make_partition(start, end, windows)
        for start, end in itertools.pairwise(sorted(split_points))
    ]


def _find_windows(variables: Input, nodes: Sequence[Node]) -> Iterator[Partition]:
    """The views that cover a contiguous range of the variables, in flat order."""
    views: set[Node] = {variables}
    base_values = BaseValues()
    for node in nodes:
        if isinstance(node, Strided | Reshaped) and node.operands[0] in views:
            views.add(node)
            load = build_definition(node, base_values.get_base_value)
            assert isinstance(load, Load)
            if load.position[0] == Partition(load.position[0].constant, node.shape).coordinate:
                yield Partition(load.position[0].constant, tuple(n for n in node.shape if n > 1))


def _make_partition(start: int, end: int, windows: set[Partition]) -> Partition:
    """Shapes the range as complete rows of the enclosing window with the most axes."""
    for window in sorted(windows, key=lambda window: (-len(window.shape), window)):
        row_size = math.prod(window.shape[1:])
        is_aligned = (start - window.start) % row_size == 0 and (end - start) % row_size == 0
        if is_aligned and window.start <= start and end <= window.start + window.size:
            return Partition(start, ((end - start) // row_size, *window.shape[1:]))
    return Partition(start, (end - start,))
