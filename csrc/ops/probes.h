// Ops that make probes and turn their values into a Jacobian.
#pragma once

#include "ops/variables.h"
#include "szmod/kernels/probes.h"
#include "szmod/kernels/signs.h"

namespace szmod::ops {

inline Stencil check_stencil(const OpCall& call, const Array& stencil,
                             int64_t column_count = kAny) {
  double* data = call.get_data<double>("stencil", stencil, {kAny, column_count});
  return {data, stencil.shape[1], int(check_range("stencil.shape[0]", stencil.shape[0], 2, 3)) - 1};
}

inline int check_objective_count(const char* name, const Array& array, int axis) {
  const int64_t count = array.shape[axis];
  if (count < 1 || count > kMaxObjectives) {
    const std::string axis_name =
        std::string(name) + ".shape[" + std::to_string(axis) + "] (the objective count)";
    check_range(axis_name.c_str(), count, 1, kMaxObjectives);
  }
  return int(count);
}

// In doubles.
constexpr int64_t kMaxScratchSize = 1 << 22;

// How many blocks may share a sum, if each keeps `width` totals.
inline int64_t get_max_sum_blocks(int64_t width) {
  return clamp<int64_t>(kMaxScratchSize / width, 1, Device::kMaxSumBlocks);
}

template <class Body>
void launch_items(const OpCall& call, int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kItems = ItemKernel<Body>::kItemsPerBlock;
  call.launch(ceil_div(count, kItems), cost * kItems, ItemKernel<Body>{body, count}, kItems);
}

inline void place_probes(SZMOD_VARIABLES, const Array& stencil, const Array& underflow) {
  const VariablesCall call(x, low, high, settings);
  call.launch_tiles(3, ComputeStencil{check_stencil(call, stencil, call.get_size()),
                                      call.get_data<double>("underflow", underflow, {})});
}

inline void form_points(const Array& x, const Array& stencil, const OptionalArray& indices,
                        int64_t first_probe, const Array& points) {
  const OpCall call("x", x);
  dispatch_storage("x", x, [&](auto type_tag) {
    using S = decltype(type_tag);
    const S* origin = call.get_data<S>("x", x, {kAny});
    const Stencil stencil_view = check_stencil(call, stencil, indices ? kAny : x.numel);
    S* out = call.get_data<S>("points", points, {kAny, x.numel});
    const int64_t row_count = points.shape[0];
    const PerturbPoint<S> perturb{
        x.numel, stencil_view,
        call.get_data<int64_t>("indices", indices, {stencil_view.column_count}),
        check_range("first_probe", first_probe, 0, stencil_view.get_probe_count()), out};
    const int64_t span = min(x.numel, FillPoints<S>::kSpan);
    call.launch(row_count * ceil_div(x.numel, FillPoints<S>::kSpan), 1 + span / 2,
                FillPoints<S>{origin, x.numel, out}, kTileWidth);
    launch_items(call, row_count, 8, perturb);
  });
}

inline void differences(const Array& values, const Array& stencil, const Array& jacobian,
                        const Array& summary, bool are_differences) {
  const OpCall call("values", values);
  const Stencil stencil_view = check_stencil(call, stencil);
  dispatch_real("values", values, [&](auto value_tag) {
    using V = decltype(value_tag);
    const V* in = call.get_data<V>("values", values, {stencil_view.get_probe_count(), kAny});
    const int m = check_objective_count("values", values, 1);
    double* summary_data = call.get_data<double>("summary", summary, {1 + m});
    const int64_t tile_count = ceil_div(stencil_view.column_count, kTileSize);
    const auto tile_maxima = call.allocate_scratch<double>(tile_count);
    dispatch_real("jacobian", jacobian, [&](auto jacobian_tag) {
      using T = decltype(jacobian_tag);
      T* out = call.get_data<T>("jacobian", jacobian, {m, stencil_view.column_count});
      call.launch(
          tile_count, 4 * m * kTileSize,
          ComputeJacobian<V, T>{in, are_differences, m, stencil_view, out, tile_maxima.get()});
    });
    call.launch(1, 1, WriteSummary<V>{in, m, tile_maxima.get(), tile_count, summary_data});
  });
}

inline void perturb(SZMOD_VARIABLES, const Arrays& origin, int64_t seed, int64_t step,
                    int64_t direction, bool is_negated) {
  VariablesCall call(x, low, high, settings);
  call.set_origin(origin);
  call.launch_tiles(2, Perturb{{uint64_t(seed), step}, direction, is_negated});
}

}  // namespace szmod::ops
