// Coordinate probes of a black-box function: the stencil, the points and the Jacobian.
//
// A stencil is a float64 matrix with one column for each probed coordinate: its value, then the
// one or two values that it takes. Probe 0 is x itself; the others go column by column.
#pragma once

#include "szmod/kernels/tiles.h"
#include "szmod/stencil.h"

namespace szmod {

struct Stencil {
  double* data;
  int64_t column_count;
  int side_count;

  SZMOD_INLINE int64_t get_probe_count() const { return 1 + side_count * column_count; }
  SZMOD_INLINE int64_t get_column(int64_t probe) const { return (probe - 1) >> (side_count - 1); }
  SZMOD_INLINE double get_perturbed_value(int64_t probe) const {
    return data[(1 + ((probe - 1) & (side_count - 1))) * column_count + get_column(probe)];
  }
};

struct ComputeStencil {
  using Shared = EmptyShared;
  Stencil stencil;
  double* underflow;

  template <class Block, class S, class Box>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, const Tile& tile, S* x, Box box) const {
    using T = Real<S>;
    const StepSizeRule<T> step_size_rule(tile.segment.settings);
    double* out = stencil.data + tile.column;
    const int64_t column_count = stencil.column_count;
    const uintptr_t addresses = merge_addresses(x, out, out + column_count) | box.get_addresses();
    for_each_strip<S, double>(block, tile.size, addresses, kTileSize, [&](const auto& strip) {
      const auto values = strip.load(x);
      const auto bounds = box.load(strip);
      const auto write_row = [&](int row, auto get_entry) {
        auto entries = strip.make_output(out + row * column_count);
        strip.for_each([&](int i, int) {
          const T value = widen(values[i]);
          entries[i] = get_entry(value, step_size_rule.evaluate(value, bounds[i]), bounds[i]);
        });
        strip.store(out + row * column_count, entries);
      };
      write_row(0, [](T value, T, Interval<T>) { return value; });
      if (stencil.side_count == 1) {
        write_row(1, [](auto... arguments) { return compute_stencil<S, false>(arguments...)[0]; });
      } else {
        write_row(1, [](auto... arguments) { return compute_stencil<S, true>(arguments...)[0]; });
        write_row(2, [](auto... arguments) { return compute_stencil<S, true>(arguments...)[1]; });
      }
      if (step_size_rule.resolution == 0) return;
      const auto underflow_count = strip.template sum<T, 1>([&](int i) {
        return Vec<T, 1>{step_size_rule.has_underflow(widen(values[i]), bounds[i]) ? T(1) : T(0)};
      });
      if (underflow_count[0] > 0 && block.is_thread_zero()) *underflow = 1;
    });
  }
};

// Makes every row a copy of x; one block writes one span of one row.
template <class S>
struct FillPoints {
  static constexpr int64_t kSpan = (kOnGpu ? 2 : 16) * kTileSize;
  using Shared = EmptyShared;
  const S* x;
  int64_t size;
  S* points;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t block_index) const {
    const int64_t span_count = size <= kSpan ? 1 : ceil_div(size, kSpan);
    const int64_t row = span_count == 1 ? block_index : block_index / span_count;
    const int64_t begin = (block_index - row * span_count) * kSpan;
    const S* source = x + begin;
    S* destination = points + row * size + begin;
    const int span = int(min(size - begin, int64_t(kSpan)));
    for_each_strip<S>(block, span, merge_addresses(source, destination), span,
                      [&](const auto& strip) {
                        const auto values = strip.load(source);
                        auto copies = strip.make_output(destination);
                        strip.for_each([&](int i, int) { copies[i] = values[i]; });
                        strip.store(destination, copies);
                      });
  }
};

// Turns a row that is a copy of x into a probe.
template <class S>
struct PerturbPoint {
  int64_t size;
  Stencil stencil;
  const int64_t* indices;  // the coordinate of each column; null if they are all, in order
  int64_t first_probe;
  S* points;

  SZMOD_KERNEL void operator()(int64_t row) const {
    const int64_t probe = first_probe + row;
    if (probe == 0 || probe >= stencil.get_probe_count()) return;
    const int64_t j = indices ? indices[stencil.get_column(probe)] : stencil.get_column(probe);
    if (uint64_t(j) >= uint64_t(size)) return;
    points[row * size + j] = narrow<S>(Real<S>(stencil.get_perturbed_value(probe)));
  }
};

// Turns values (probes x M) into the Jacobian (M x columns), and finds each tile's max |entry|.
template <class V, class T>
struct ComputeJacobian {
  using Shared = EmptyShared;
  const V* values;
  bool are_differences;  // the rows after the first have had it subtracted
  int objective_count;
  Stencil stencil;
  T* jacobian;
  double* tile_maxima;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t tile_index) const {
    const double result = stencil.side_count == 2 ? write_tile<2>(block, tile_index)
                                                  : write_tile<1>(block, tile_index);
    if (block.is_thread_zero()) tile_maxima[tile_index] = result;
  }

  template <int SideCount, class Block>
  SZMOD_KERNEL double write_tile(const Block& block, int64_t tile_index) const {
    const int64_t begin = tile_index * kTileSize, column_count = stencil.column_count,
                  m = objective_count;
    const int64_t size = min(column_count - begin, int64_t(kTileSize));
    const double* base_point = stencil.data + begin;
    const V *base_values = values, *probe_values = values + (1 + SideCount * begin) * m;
    T* out = jacobian + begin;
    const bool subtracts_base = !are_differences;
    return block.template reduce_max_nonnegative<double>(size, [=](int64_t i) {
      Vec<double, SideCount> perturbed;
      for (int side = 0; side < SideCount; ++side)
        perturbed[side] = base_point[(1 + side) * column_count + i];
      const auto weights = compute_stencil_weights(base_point[i], perturbed);
      double max_abs_entry = 0;
      for (int64_t k = 0; k < m; ++k) {
        double derivative = 0;
        const double base_value = subtracts_base ? double(base_values[k]) : 0.0;
        for (int side = 0; side < SideCount; ++side) {
          derivative +=
              weights[side] * (double(probe_values[(SideCount * i + side) * m + k]) - base_value);
        }
        out[k * column_count + i] = T(derivative);
        max_abs_entry = max(max_abs_entry, double(abs_or_infinity(T(derivative))));
      }
      return max_abs_entry;
    });
  }
};

// summary = (the Jacobian's max |entry|, then the M base values), which is all that the host reads.
template <class V>
struct WriteSummary {
  using Shared = EmptyShared;
  const V* values;
  int objective_count;
  const double* tile_maxima;
  int64_t tile_count;
  double* summary;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t) const {
    const double result = block.template reduce_max_nonnegative<double>(
        tile_count, [&](int64_t i) { return tile_maxima[i]; });
    block.each(objective_count, [&](int64_t k) { summary[1 + k] = values[k]; });
    if (block.is_thread_zero()) summary[0] = result;
  }
};

}  // namespace szmod
