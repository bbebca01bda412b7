"""Generates an objective for a GPU, where one thread or a few evaluate each probe."""

import math
from collections.abc import Sequence

from szmod._compiler.codegen.cuda_base_point import DECLARE_CACHE, BasePoint, declare_variables
from szmod._compiler.codegen.cuda_emitter import CudaEmitter, is_shared_loop
from szmod._compiler.codegen.generator import Generator, Kernel, indent
from szmod._compiler.codegen.memory import MemoryLayout
from szmod._compiler.ir.expressions import SAMPLE, Loop, find_reachable
from szmod._compiler.ir.indices import make_outer_variables
from szmod._compiler.ir.nodes import Input, Node
from szmod._compiler.ir.propagation import Partition

CUDA_ALIGNMENT = 4  # in elements; a memory sector of float64
MIN_ITERATIONS_PER_LANE = 4


class CudaGenerator(Generator):
    def __init__(
        self, variables: Input, outputs: Sequence[Node], scalar_type: str, is_fused: bool
    ) -> None:
        super().__init__(variables, outputs, scalar_type, is_fused, MemoryLayout(CUDA_ALIGNMENT))

    def emit_partition(self, partition: Partition) -> Kernel:
        deltas = self.deltas[partition]
        emitter = CudaEmitter(self.memory, deltas, has_lanes=True)
        if any(SAMPLE in delta.free_variables for delta in deltas):
            scope = emitter.open_loop(emitter.root, SAMPLE, deltas)
            scope.add_line("const int sample = min(row, samples.count - 1);")
            scope.add_line(DECLARE_CACHE)
            emitter.emit_loads(scope)
            scope.add_line(f"set_deltas(deltas, row, {emitter.format_scalars(deltas, scope)});")
            emitter.close_loop(scope)
        else:
            emitter.emit_loads(emitter.root)
            scalars = emitter.format_scalars(deltas, emitter.root)
            emitter.root.add_line(f"set_deltas(deltas, 0, {scalars});")
        lines = [
            *declare_variables(f"j - {partition.start}", make_outer_variables(partition.shape)),
            *emitter.get_lines(),
        ]
        body = indent("\n".join([*lines, "return deltas;"]), 2)
        text = f"if (uint32_t(j - {partition.start}) < {partition.size}) {{\n{body}\n}}\n"
        return Kernel(text, emitter.cost, partition.size / 8, len(lines))

    def emit_source(self, kernels: dict[Partition, Kernel]) -> str:
        roots, values = self.get_roots(kernels), self.get_values()
        nodes = [node for node in self.find_cached_nodes(roots) if not isinstance(node, Input)]
        base_point = BasePoint(self.memory, nodes, roots)
        reader = CudaEmitter(self.memory, values)
        result = reader.format_scalars(values, reader.root)
        member_source = _TEMPLATE.format(
            memory=self.memory,
            lane_count=self._count_probe_lanes(kernels),
            width=base_point.width,
            cost=math.ceil(base_point.cost),
            base_point=indent(base_point.text),
            values=indent("\n".join([DECLARE_CACHE, *reader.get_lines(), f"return {result};\n"])),
            deltas=indent("".join(kernel.text for kernel in kernels.values())),
        )
        cost = self.estimate_probe_cost(kernels) / (SAMPLE.extent if self.is_fused else 1)
        return self.format_objective(member_source, math.ceil(cost), 0)

    def _count_probe_lanes(self, kernels: dict[Partition, Kernel]) -> int:
        expressions = find_reachable(
            [delta for partition in kernels for delta in self.deltas[partition]]
        )
        loops = (loop.variable for loop in expressions if isinstance(loop, Loop))
        extent = max((variable.extent for variable in loops if is_shared_loop(variable)), default=1)
        # Neighboring probes read adjacent memory, so a warp takes four unless they are few.
        max_count = 8 if self.variables.size >= 512 else 32
        return max(1, min(max_count, extent // MIN_ITERATIONS_PER_LANE))


_TEMPLATE = """\
  using P = Pack<T, 1>;
  using I = P::IntegerPack;
  static constexpr int kMaxProbeLanes = {lane_count};

  static Workload get_base_workload() {{ return {{{width}, {cost}}}; }}

  template <class Group>
  SZMOD_KERNEL Vec<T, kObjectives> evaluate_base_point(const Group& group,
                                                       const Samples<T>& samples) const {{
    const auto local_group = group.get_local_group();
    const T *constants = packed_constants, *x = samples.x;
    T* point = samples.point_cache + {memory.point.padding};
    T* caches = samples.sample_caches + {memory.sample.padding};
{base_point}    const int sample = samples.count - 1;
{values}  }}

  template <class Lanes>
  SZMOD_KERNEL Deltas<T, kObjectives> compute_deltas(
      const Lanes& lanes, const Samples<T>& samples, int64_t j, T perturbed) const {{
    const T *constants = packed_constants, *x = samples.x;
    T* point = samples.point_cache + {memory.point.padding};
    T* caches = samples.sample_caches + {memory.sample.padding};
    Deltas<T, kObjectives> deltas{{}};
{deltas}    return deltas;
  }}
"""
