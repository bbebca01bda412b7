"""Emits the CUDA code that fills an objective's caches, on all the threads of a group."""

import math
from collections import defaultdict
from collections.abc import Sequence

from szmod._compiler.codegen.cuda_emitter import CudaEmitter
from szmod._compiler.codegen.cuda_stages import (
    WARP_SIZE,
    InliningBaseValues,
    Stage,
    assign_stages,
    count_rows,
    define_item,
    get_domain,
    get_max_segment_count,
    get_merge_stage,
    is_row_reduction,
)
from szmod._compiler.codegen.generator import find_loads, indent
from szmod._compiler.codegen.memory import MemoryLayout
from szmod._compiler.ir.expressions import SAMPLE, Expression
from szmod._compiler.ir.indices import (
    Position,
    Variable,
    compute_strides,
    make_outer_position,
    make_outer_variables,
    ravel,
)
from szmod._compiler.ir.nodes import Node
from szmod._compiler.ir.reductions import Reduced

DECLARE_CACHE = "T* cache = caches + sample * kSampleSize;"
_REDUCTION_FUNCTORS = {"add": "Add{}", "maximum": "Maximum{}", "minimum": "Minimum{}"}
# Load latency dominates if terms cost little or exceed the cache; unrolling overlaps the loads.
MAX_UNROLLED_TERM_COST, MIN_STREAMED_TERMS, MAX_STREAMED_LOADS = 6, 2**18, 12


class BasePoint:
    """`text` computes what `roots` load; `width` and `cost` are its Workload (szmod/group.h)."""

    def __init__(
        self, memory: MemoryLayout, nodes: Sequence[Node], roots: list[Expression]
    ) -> None:
        self._memory, self._stages = memory, assign_stages(nodes)
        self._code: dict[Stage, str] = defaultdict(str)
        self._pending = {node for node, _ in find_loads(roots)}
        self.width, self.cost = 1, 0.0
        # From the last stage back, so that a node that only its own stage reads is never stored.
        for stage in sorted(set(self._stages.values()), reverse=True):
            self._emit_stage(stage)
        self.text = "".join(
            f"{code}{_get_group_name(stage)}.sync();\n"
            for stage, code in sorted(self._code.items())
        )

    def _emit_stage(self, stage: Stage) -> None:
        nodes = [node for node, start in self._stages.items() if start == stage]
        reductions: dict[object, list[Reduced]] = defaultdict(list)
        for node in nodes:
            if node in self._pending and is_row_reduction(node):
                reductions[node.operand.shape, node.axes, node.op, node.is_sampled].append(node)
        for reduction_group in reductions.values():
            self._emit_reductions(stage, reduction_group)
        elements: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            if node in self._pending and not is_row_reduction(node):
                elements[node.shape, node.is_sampled].append(node)
        for element_group in elements.values():
            self._emit_elements(stage, element_group)

    def _emit_elements(self, stage: Stage, nodes: list[Node]) -> None:
        first, base_values = nodes[0], InliningBaseValues(self._stages, stage)
        for node in nodes:
            base_values.get_base_value(node, make_outer_position(node.shape))
        emitter, _ = self._emit_items(base_values, [], first)
        lines = [
            *_declare_rows(make_outer_variables(first.shape), first.is_sampled),
            *emitter.get_lines(),
        ]
        self._code[stage] += (
            f"{_get_group_name(stage)}.each({_format_row_count(first)}, [=](int64_t row) {{\n"
            f"{_format_body(lines)}}});\n"
        )
        self.width = max(self.width, count_rows(first))

    def _emit_items(
        self, base_values: InliningBaseValues, results: list[Expression], node: Node
    ) -> tuple[CudaEmitter, int]:
        """Computes `results` over the domain of `node`, and stores the inlined pending nodes.

        Returns the emitter, and the number of its leading lines that are loads.
        """
        stored = {
            inlined: element
            for inlined, element in base_values.inlined.items()
            if inlined in self._pending and inlined.is_sampled == node.is_sampled
        }
        roots = [*results, *(value for _, value in stored.values())]
        emitter = CudaEmitter(self._memory, roots)
        emitter.emit_loads(emitter.root)
        load_count = len(emitter.get_lines())
        for inlined, (position, value) in stored.items():
            name = emitter.emit_value(value, emitter.root)
            emitter.root.add_line(
                f"{self._format_element(emitter, inlined, position)} = {name}[0];"
            )
        for result in results:
            emitter.emit_value(result, emitter.root)
        self._pending = (self._pending - stored.keys()) | {node for node, _ in find_loads(roots)}
        self.cost += (1 + emitter.cost) * _count_items(node)
        return emitter, load_count

    def _emit_reductions(self, stage: Stage, nodes: list[Reduced]) -> None:
        first, base_values = nodes[0], InliningBaseValues(self._stages, stage)
        terms = [define_item(node, base_values.get_base_value) for node in nodes]
        emitter, load_count = self._emit_items(base_values, terms, first)
        variables = make_outer_variables(first.operand.shape)
        reduced = [variables[axis] for axis in first.axes]
        declare_rows = _declare_rows([v for v in variables if v not in reduced], first.is_sampled)
        result = emitter.format_scalars(terms, emitter.root)
        loads, rest = emitter.get_lines()[:load_count], emitter.get_lines()[load_count:]
        term_lines = [*declare_rows, *declare_variables("i", reduced), *loads, "return [=] {"]
        term_lines += [*(f"  {line}" for line in [*rest, f"return {result};"]), "};"]
        result_position = make_outer_position(first.shape)
        store_lines = declare_rows + [
            f"{self._format_element(emitter, node, result_position)} = totals[{k}];"
            for k, node in enumerate(nodes)
        ]
        length, segment_count = math.prod(first.extents), get_max_segment_count(first)
        is_row_major = first.size == 1 or self._is_contiguous(terms, reduced)
        shape = f"RowShape{{{_format_row_count(first)}, {length}, {int(is_row_major)}}}"
        has_low_cost = emitter.cost <= MAX_UNROLLED_TERM_COST
        is_streamed = _count_items(first) >= MIN_STREAMED_TERMS and load_count <= MAX_STREAMED_LOADS
        unroll = 8 if has_low_cost else 4 if is_streamed else 1
        self.width = max(self.width, count_rows(first) * min(length, WARP_SIZE * segment_count))
        if segment_count == 1:
            self._add_reduction(stage, nodes, unroll, shape, term_lines, store_lines)
            return
        shape = f"group.split_rows({shape}, {segment_count})"
        offsets = [self._memory.point.allocate(count_rows(first) * segment_count) for _ in nodes]
        partials = [f"point[{offset} + row * {segment_count} + {{}}]" for offset in offsets]
        partial_lines = [f"{p.format('segment')} = totals[{k}];" for k, p in enumerate(partials)]
        self._add_reduction(stage, nodes, unroll, shape, term_lines, partial_lines)
        partial_loads = ", ".join(partial.format("i") for partial in partials)
        self._add_reduction(
            get_merge_stage(first, stage),
            nodes,
            8,
            f"RowShape{{{_format_row_count(first)}, {shape}.segment_count, true}}",
            [f"return Vec<T, {len(nodes)}>{{{partial_loads}}};"],
            store_lines,
        )

    def _add_reduction(
        self,
        stage: Stage,
        nodes: list[Reduced],
        unroll: int,
        shape: str,
        term_lines: list[str],
        store_lines: list[str],
    ) -> None:
        self._code[stage] += (
            f"{_get_group_name(stage)}.template reduce_rows<T, {len(nodes)}, {unroll}>(\n"
            f"    {shape}, {_REDUCTION_FUNCTORS[nodes[0].op]}, [=](int64_t row, int64_t i) {{\n"
            f"{_format_body(term_lines)}"
            f"}}, [=](int64_t row, int segment, Vec<T, {len(nodes)}> totals) {{\n"
            f"{_format_body(store_lines)}}});\n"
        )

    def _format_element(self, emitter: CudaEmitter, node: Node, position: Position) -> str:
        region, offset, strides = self._memory.get_allocation(node)
        return f"{region.name}[{emitter.format_index(ravel(position, strides) + offset)}]"

    def _is_contiguous(self, terms: list[Expression], reduced: list[Variable]) -> bool:
        """Whether the largest array that the terms read has a reduced axis innermost."""
        loads = find_loads(terms)
        if not loads:
            return True
        node, load = max(loads, key=lambda entry: entry[0].size)
        allocation = self._memory.allocations.get(node)
        address = ravel(
            load.position, allocation.strides if allocation else compute_strides(node.shape)
        )
        return any((variable, 1) in address.terms for variable in reduced)


def declare_variables(flat_index: str, variables: Sequence[Variable]) -> list[str]:
    """Lines that unravel a row-major index."""
    extents = [variable.extent for variable in variables]
    unsigned = f"uint{32 if math.prod(extents) < 2**32 else 64}_t({flat_index})"
    return [
        f"const int {variable.name} = {unsigned} / {stride}"
        + (f" % {variable.extent};" if stride * variable.extent < math.prod(extents) else ";")
        for variable, stride in zip(variables, compute_strides(extents), strict=True)
        if variable.extent > 1
    ]


def _declare_rows(variables: Sequence[Variable], is_sampled: bool) -> list[str]:
    if not is_sampled:
        return declare_variables("row", variables)
    return [*declare_variables("row", [SAMPLE, *variables]), DECLARE_CACHE]


def _count_items(node: Node) -> int:
    return count_rows(node) // node.size * math.prod(get_domain(node))


def _format_row_count(node: Node) -> str:
    return f"int64_t({node.size})" + " * samples.count" * node.is_sampled


def _format_body(lines: list[str]) -> str:
    return indent("".join(f"{line}\n" for line in lines), 2)


def _get_group_name(stage: Stage) -> str:
    return "local_group" if stage.is_local else "group"
