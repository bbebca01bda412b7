// The update of x, in one pass over it, from a stored Jacobian or from regenerated directions.
//
// A source fills the fragment `gradient` in operator()(block, shared, tile, strip, x, box,
// gradient).
#pragma once

#include "szmod/descent.h"
#include "szmod/kernels/rows.h"
#include "szmod/kernels/tiles.h"
#include "szmod/random.h"

namespace szmod {

// The source J^T coefficients.
template <class T>
struct StoredGradient {
  using Scalar = T;
  using Shared = EmptyShared;
  Rows<T> rows;
  const double* coefficients;

  SZMOD_INLINE int get_cpu_strip_size() const { return rows.get_cpu_strip_size(); }
  SZMOD_INLINE uintptr_t get_addresses(const Tile& tile) const {
    return rows.slice_from_column(tile.column).get_addresses();
  }

  template <class Block, class Strip, class Values, class Box, class Fragment>
  SZMOD_KERNEL void operator()(const Block&, Shared&, const Tile& tile, const Strip& strip,
                               const Values&, const Box&, Fragment& gradient) const {
    combine_rows(strip, rows.slice_from_column(tile.column), coefficients, gradient);
  }
};

// out = scale J^T coefficients; one block writes one tile.
template <class T>
struct Combine {
  using Shared = EmptyShared;
  Rows<T> rows;
  const double* coefficients;
  T scale;
  T* out;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t block_index) const {
    const int64_t column = block_index * kTileSize;
    const Rows<T> tile = rows.slice_from_column(column);
    const int size = int(min(rows.stride - column, int64_t(kTileSize)));
    const T factor = scale;
    for_each_strip<T>(block, size, tile.get_addresses() | merge_addresses(out), kTileSize,
                      [&](const auto& strip) {
                        auto combined = strip.make_output(out + column);
                        combine_rows(strip, tile, coefficients, combined);
                        strip.for_each([&](int i, int) { combined[i] *= factor; });
                        strip.store(out + column, combined);
                      });
  }
};

// A segment's `auxiliary` holds Adam's two moments, one after the other; it is null without Adam.
template <class Source>
struct Update {
  using Shared = typename Source::Shared;
  Source source;
  RngKey rng_key;

  template <class Block, class S, class Box>
  SZMOD_KERNEL void operator()(const Block& block, Shared& shared, const Tile& tile, S* x,
                               Box box) const {
    using T = Real<S>;
    using Gradient = typename Source::Scalar;
    const Segment& segment = tile.segment;
    const uint32_t rounding_seed =
        sizeof(S) == 2 ? rng_key.generate_words(Stream::kRounding, 0, uint32_t(tile.index))[0] : 0;
    T* mean = segment.auxiliary ? static_cast<T*>(segment.auxiliary) + tile.offset : nullptr;
    T* mean_square = mean ? mean + segment.size : nullptr;
    const Adam<T> adam = mean ? Adam<T>(segment.settings) : Adam<T>{};
    const T learning_rate = T(segment.settings.learning_rate);
    const uintptr_t addresses =
        merge_addresses(x, mean, mean_square) | box.get_addresses() | source.get_addresses(tile);
    for_each_strip<S, Gradient>(
        block, tile.size, addresses, source.get_cpu_strip_size(), [&](const auto& strip) {
          auto values = strip.load(x);
          const auto bounds = box.load(strip);
          auto gradient = strip.template make_buffer<Gradient>();
          source(block, shared, tile, strip, values, bounds, gradient);
          const auto update_element = [&](int i, int index_in_tile, T update) {
            values[i] = narrow_stochastic<S>(apply_update(widen(values[i]), update, bounds[i]),
                                             hash_counter(rounding_seed + uint32_t(index_in_tile)));
          };
          if (mean) {
            auto means = strip.load(mean), mean_squares = strip.load(mean_square);
            strip.for_each([&](int i, int index_in_tile) {
              update_element(i, index_in_tile,
                             adam.compute_update(T(gradient[i]), means[i], mean_squares[i]));
            });
            strip.store(mean, means);
            strip.store(mean_square, mean_squares);
          } else {
            strip.for_each([&](int i, int index_in_tile) {
              update_element(i, index_in_tile, learning_rate * T(gradient[i]));
            });
          }
          strip.store(x, values);
        });
  }
};

// Writes the source's gradient out instead of descending along it.
template <class Source>
struct WriteGradient {
  using Shared = typename Source::Shared;
  using Gradient = typename Source::Scalar;
  Source source;
  Gradient* out;

  template <class Block, class S, class Box>
  SZMOD_KERNEL void operator()(const Block& block, Shared& shared, const Tile& tile, S* x,
                               Box box) const {
    Gradient* destination = out + tile.column;
    const uintptr_t addresses =
        merge_addresses(x, destination) | box.get_addresses() | source.get_addresses(tile);
    for_each_strip<S, Gradient>(block, tile.size, addresses, kTileSize, [&](const auto& strip) {
      auto gradient = strip.make_output(destination);
      source(block, shared, tile, strip, strip.load(x), box.load(strip), gradient);
      strip.store(destination, gradient);
    });
  }
};

}  // namespace szmod
