"""Orders the cached nodes of a base point, so that a GPU needs few barriers between blocks.

Each phase ends in such a barrier. It begins with local steps, in which every block computes the
same small nodes for itself, and ends with one global step, whose work the blocks divide.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

from szmod._compiler.codegen.generator import find_loads
from szmod._compiler.ir.expressions import SAMPLE, TRUE, Expression, is_in_range
from szmod._compiler.ir.indices import Position, Shape, compute_strides, make_outer_position, ravel
from szmod._compiler.ir.nodes import ElementReader, Node
from szmod._compiler.ir.propagation import BaseValues, build_definition
from szmod._compiler.ir.reductions import MAX_UNROLLED_EXTENT, Reduced

GLOBAL_STEP = math.inf
MAX_LOCAL_TERMS, MAX_LOCAL_ROWS = 256, 64
# The warps that an H100 holds; more segments would only add partial results.
WARP_COUNT, WARP_SIZE = 2112, 32


class Stage(NamedTuple):
    phase: int
    step: float

    @property
    def is_local(self) -> bool:
        return self.step != GLOBAL_STEP

    def get_next(self) -> "Stage":
        return Stage(self.phase, self.step + 1) if self.is_local else Stage(self.phase + 1, 0)


def is_row_reduction(node: Node) -> TypeGuard[Reduced]:
    """Whether threads share each element. Products keep their order, which a probe repeats."""
    if not isinstance(node, Reduced):
        return False
    return node.op != "mul" and math.prod(node.extents) > MAX_UNROLLED_EXTENT


def get_domain(node: Node) -> Shape:
    """The shape of the work that threads divide."""
    return node.operand.shape if is_row_reduction(node) else node.shape


def define_item(node: Node, read: ElementReader) -> Expression:
    """A term of a row reduction or an element of another node, at the domain's outer variables."""
    if is_row_reduction(node):
        return read(node.operand, make_outer_position(node.operand.shape))
    return build_definition(node, read)


def count_rows(node: Node) -> int:
    return node.size * (SAMPLE.extent if node.is_sampled else 1)


def get_max_segment_count(node: Node) -> int:
    """Into how many segments each row of a reduction may be split, to keep more warps busy."""
    if not is_row_reduction(node) or node.operand.size <= MAX_LOCAL_TERMS:
        return 1
    length, row_count = math.prod(node.extents), count_rows(node)
    if row_count <= MAX_LOCAL_ROWS:
        return min(math.ceil(length / WARP_SIZE), WARP_COUNT // row_count)
    # Merging this many rows takes another barrier, which only long rows amortize.
    return max(1, min(length // 2048, 4 * WARP_COUNT // row_count))


def get_merge_stage(node: Node, stage: Stage) -> Stage:
    """The stage in which a node that starts at `stage` is written."""
    if get_max_segment_count(node) == 1:
        return stage
    return Stage(stage.phase + 1, 0 if count_rows(node) <= MAX_LOCAL_ROWS else GLOBAL_STEP)


def assign_stages(nodes: Sequence[Node]) -> dict[Node, Stage]:
    """The earliest stage at which each node can start. `nodes` are in topological order."""
    stages: dict[Node, Stage] = {}
    for node in nodes:
        term_count = node.operand.size if isinstance(node, Reduced) else node.size
        is_local = term_count <= MAX_LOCAL_TERMS
        earliest = max(_find_dependencies(node, is_local, stages), default=Stage(0, 0))
        stages[node] = earliest if is_local else Stage(earliest.phase, GLOBAL_STEP)
    return stages


def _find_dependencies(node: Node, is_local: bool, stages: dict[Node, Stage]) -> Iterator[Stage]:
    domain = get_domain(node)
    flat_index = ravel(make_outer_position(domain), compute_strides(domain))
    for operand, load in find_loads([define_item(node, BaseValues().get_base_value)]):
        if (stage := stages.get(operand)) is None:
            continue
        # A thread that reads only the element with its own index can compute that element too.
        can_inline = (
            not is_row_reduction(operand)
            and stage.is_local == is_local
            and operand.size == math.prod(domain)
            and ravel(load.position, compute_strides(operand.shape)) == flat_index
            and all(
                is_in_range(*axis) is TRUE
                for axis in zip(load.position, operand.shape, strict=True)
            )
        )
        yield stage if can_inline else get_merge_stage(operand, stage).get_next()


class InliningBaseValues(BaseValues):
    """Computes the nodes of one stage where they are read, and records those positions."""

    def __init__(self, stages: dict[Node, Stage], stage: Stage) -> None:
        super().__init__()
        self._stages, self._stage = stages, stage
        self.inlined: dict[Node, tuple[Position, Expression]] = {}

    def get_base_value(self, node: Node, position: Position) -> Expression:
        if self._stages.get(node) != self._stage:
            return super().get_base_value(node, position)
        if node not in self.inlined:
            self.inlined[node] = position, node.build_element(self.get_base_value, position)
        return self.inlined[node][1]
