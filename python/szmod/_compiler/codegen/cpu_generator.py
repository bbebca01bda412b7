"""Generates an objective for the CPU, whose vector lanes are neighboring probes or elements."""

import math
from collections.abc import Sequence

from szmod._compiler.codegen.emitter import Emitter
from szmod._compiler.codegen.generator import Generator, Kernel, choose_lane_axis, indent
from szmod._compiler.codegen.memory import MemoryLayout
from szmod._compiler.ir import expressions
from szmod._compiler.ir.expressions import SAMPLE, Expression, Loop, find_reachable
from szmod._compiler.ir.indices import (
    Index,
    Variable,
    make_outer_position,
    make_outer_variables,
    ravel,
)
from szmod._compiler.ir.nodes import Input, Node
from szmod._compiler.ir.propagation import Partition, PartitionProbe, build_definition

CPU_ALIGNMENT = 16  # in elements; a cache line of float32


class CpuGenerator(Generator):
    def __init__(
        self, variables: Input, outputs: Sequence[Node], scalar_type: str, is_fused: bool
    ) -> None:
        super().__init__(variables, outputs, scalar_type, is_fused, MemoryLayout(CPU_ALIGNMENT))
        self._is_perturbed: dict[Partition, Expression] = {}

    def derive_deltas(self, partition: Partition, probe: PartitionProbe) -> None:
        super().derive_deltas(partition, probe)
        self._is_perturbed[partition] = expressions.to_bool(probe.perturbation)

    def emit_partition(self, partition: Partition) -> Kernel:
        deltas, size = self.deltas[partition], self.variables.size
        emitter = Emitter(self.memory, choose_lane_axis(partition.shape), deltas)
        scope = emitter.root
        if self.is_fused:
            scope = emitter.open_loop(scope, SAMPLE, deltas)
            scope.add_line("const T* cache = caches + sample * kSampleSize;")
        else:
            scope.add_line(
                f"if (!any({emitter.emit_value(self._is_perturbed[partition], scope)})) return;"
            )
        for objective_index, delta in enumerate(deltas):
            address = partition.coordinate + objective_index * size
            if self.is_fused:
                address += Index.from_atom(SAMPLE) * (len(deltas) * size)
            emitter.emit_store(scope, "deltas", address, delta)
        if self.is_fused:
            emitter.close_loop(scope)
        return self._make_kernel(emitter, make_outer_variables(partition.shape))

    def _emit_cached_node(self, node: Node) -> Kernel:
        """Computes a cached node, with the lanes along the axis of lowest cost."""
        value = build_definition(node, self.base_values.get_base_value)
        variables = make_outer_variables(node.shape)
        region, offset, strides = self.memory.get_allocation(node)
        loops = [loop.variable for loop in find_reachable([value]) if isinstance(loop, Loop)]
        lanes = [axis for axis in (*variables, *loops) if axis.extent > 1]
        kernels = []
        for lane in lanes or (None,):
            emitter = Emitter(self.memory, lane, [value])
            address = ravel(make_outer_position(node.shape), strides) + offset
            emitter.emit_store(emitter.root, region.name, address, value)
            kernels.append(self._make_kernel(emitter, variables))
        return min(kernels, key=lambda kernel: kernel.cost * kernel.pack_count)

    def _make_kernel(self, emitter: Emitter, variables: Sequence[Variable]) -> Kernel:
        lane, lines = emitter.lane, emitter.get_lines()
        # Several vectors in a pack hide the latency of sums, but raise register pressure.
        vector_count = (lane.extent if lane else 1) // (8 if self.scalar_type == "double" else 16)
        max_pack_vectors = 4 if len(lines) < 60 else 2 if len(lines) < 300 else 1
        if emitter.table_entries > 128:
            max_pack_vectors = min(max_pack_vectors, 2)
        pack_vectors = min(
            max_pack_vectors, 4 if vector_count >= 12 else 2 if vector_count >= 4 else 1
        )
        items, pack_count, setup = "1", 1.0, []
        for variable in sorted(variables, key=lambda axis: (axis is lane, axis.name))[::-1]:
            if variable is lane:
                extent, scaling = f"(({variable.extent - 1}) / P::kWidth + 1)", " * P::kWidth"
                pack_count *= math.ceil(variable.extent / 8)
            else:
                extent, scaling, pack_count = str(variable.extent), "", pack_count * variable.extent
            if variable.extent > 1:
                setup.append(
                    f"const int64_t {variable.name} = item / ({items}) % {extent}{scaling};"
                )
                items = f"{items} * {extent}" if items != "1" else f"int64_t({extent})"
        body = indent("\n".join(setup + lines))
        item_cost = math.ceil(emitter.cost * pack_vectors)
        text = (
            f"{{\n  using P = Pack<T, {pack_vectors}>;\n  using I = P::IntegerPack;\n"
            f"  group.for_each_parallel({items}, {item_cost}, [=](int64_t item) {{\n"
            f"{body}\n  }});\n}}\n"
        )
        return Kernel(text, emitter.cost, pack_count, len(lines) * pack_vectors)

    def emit_source(self, kernels: dict[Partition, Kernel]) -> str:
        values = self.get_values()
        reader = Emitter(self.memory, None, values)
        results = ", ".join(f"{reader.emit_value(value, reader.root)}[0]" for value in values)
        cache_code = {False: "", True: ""}
        for node in self.find_cached_nodes(self.get_roots(kernels)):
            cache_code[node.is_sampled] += (
                self._emit_input_copy(node)
                if isinstance(node, Input)
                else self._emit_cached_node(node).text
            )
            cache_code[node.is_sampled] += "group.sync();\n"
        point, sample = self.memory.point, self.memory.sample
        member_source = _TEMPLATE.format(
            point=point,
            sample=sample,
            prepare=indent(cache_code[False]),
            observe=indent(cache_code[True]),
            values=indent("\n".join([*reader.get_lines(), f"return {{{results}}};\n"])),
            deltas=indent("".join(kernel.text for kernel in kernels.values())),
        )
        return self.format_objective(
            member_source, math.ceil(self.estimate_probe_cost(kernels) / 8), CPU_ALIGNMENT
        )

    def _emit_input_copy(self, node: Input) -> str:
        offset = self.memory.get_allocation(node).offset
        if node is self.variables:
            return (
                f"group.each({node.size}, 1, [=](int64_t j) {{ point[{offset} + j] = x[j]; }});\n"
            )
        row_count, width = node.shape[0], math.prod(node.shape[1:])
        return (
            f"for (int64_t i = 0; i < {row_count}; ++i) {{\n  const T* row = batch.row(i);\n"
            f"  T* copy = cache + {offset} + i * {width};\n"
            f"  group.each({width}, 1, [=](int64_t j) {{ copy[j] = row[j]; }});\n}}\n"
        )


_TEMPLATE = """\
  static constexpr bool kHasBatchedDeltas = true;

  template <class Group>
  SZMOD_KERNEL void prepare(const Group& group, const T* x, T* point_cache) const {{
    const T* constants = packed_constants;
    T* point = align_to_cache_line(point_cache) + {point.padding};
{prepare}  }}

  template <class Group>
  SZMOD_KERNEL void observe(const Group& group, EvaluationContext<T> context,
                            const Batch<T>& batch) const {{
    const T* constants = packed_constants;
    const T* point = align_to_cache_line(context.point_cache) + {point.padding};
    T* cache = align_to_cache_line(context.sample_cache) + {sample.padding};
{observe}  }}

  template <class Group>
  SZMOD_KERNEL Vec<T, kObjectives> values(const Group&, EvaluationContext<T> context) const {{
    using P = Pack<T, 1>;
    using I = P::IntegerPack;
    const T* constants = packed_constants;
    const T* point = align_to_cache_line(context.point_cache) + {point.padding};
    const T* cache = align_to_cache_line(context.sample_cache) + {sample.padding};
{values}  }}

  template <class Group>
  SZMOD_KERNEL void compute_all_deltas(const Group& group, EvaluationContext<T> context,
                                       int sample_count, const T* perturbed, T* deltas) const {{
    const T* constants = packed_constants;
    const T* point = align_to_cache_line(context.point_cache) + {point.padding};
    const T* caches = align_to_cache_line(context.sample_cache) + {sample.padding};
{deltas}  }}
"""
