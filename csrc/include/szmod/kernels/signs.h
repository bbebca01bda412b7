// Random +-1 directions, regenerated tile by tile wherever they are needed.
//
// A probe puts each variable at one end of its interval [x - v, x + v], clamped and rounded.
// Dividing by half the interval's actual width keeps the estimate unbiased in spite of both.
#pragma once

#include "szmod/kernels/tiles.h"
#include "szmod/random.h"
#include "szmod/stencil.h"

namespace szmod {

// Element i of a tile takes bit i / kSignWords of word i % kSignWords, so shifts are uniform.
constexpr int kSignWords = kTileSize / 32;

// Fills `words` for `count` directions from `first_direction` on.
template <class Block>
SZMOD_KERNEL void generate_signs(const Block& block, RngKey rng_key, const Tile& tile,
                                 int64_t first_direction, int direction_count, uint32_t* words) {
  constexpr int kCallsPerDirection = kSignWords / 4;
  const uint32_t first_call = uint32_t(tile.index) * kCallsPerDirection,
                 first_subsequence = uint32_t(first_direction);
  block.each(direction_count * kCallsPerDirection, [=](int64_t call) {
    const Words random_words = rng_key.generate_words(
        Stream::kSigns, first_subsequence + uint32_t(call) / kCallsPerDirection,
        first_call + uint32_t(call) % kCallsPerDirection);
    SZMOD_UNROLL
    for (int k = 0; k < 4; ++k) words[4 * call + k] = random_words[k];
  });
  block.sync();
}

// `value`, negated if this bit of `signs` is set.
template <class T>
SZMOD_INLINE T apply_sign(T value, uint32_t signs, int bit) {
  return signs & 1u << bit ? -value : value;
}

// A segment's `auxiliary` holds the unperturbed values.
struct Perturb {
  struct alignas(16) Shared {
    uint32_t words[kSignWords];
  };
  RngKey rng_key;
  int64_t direction;
  bool is_negated;

  template <class Block, class S, class Box>
  SZMOD_KERNEL void operator()(const Block& block, Shared& shared, const Tile& tile, S* x,
                               Box box) const {
    using T = Real<S>;
    const S* origin = static_cast<const S*>(tile.segment.auxiliary) + tile.offset;
    const StepSizeRule<T> step_size_rule(tile.segment.settings);
    const uint32_t sign_flip = is_negated ? ~0u : 0u;
    for_each_strip<S>(
        block, tile.size, merge_addresses(x, origin) | box.get_addresses(), kTileSize,
        [&](const auto& strip) {
          const auto values = strip.load(origin);
          const auto bounds = box.load(strip);
          // A GPU generates the signs while the loads are in flight.
          if (strip.offset == 0) generate_signs(block, rng_key, tile, direction, 1, shared.words);
          auto perturbed = strip.make_output(x);
          strip.template for_each_in_rows<kSignWords>([&](int i, int bit, int word) {
            const T value = widen(values[i]), step_size = step_size_rule.evaluate(value, bounds[i]);
            perturbed[i] = perturb_value<S>(
                value, apply_sign(step_size, shared.words[word] ^ sign_flip, bit), bounds[i]);
          });
          strip.store(x, perturbed);
        });
  }
};

// The source (kernels/update.h) that is the sum over directions of coefficient * sign / step size.
template <class T>
struct RandomGradient {
  static constexpr int kMaxBatchSize = 4;  // directions whose signs are generated together
  using Scalar = T;
  struct alignas(16) Shared {
    uint32_t words[kMaxBatchSize * kSignWords];
  };
  RngKey rng_key;
  int64_t first_direction, direction_count;
  const T* coefficients;

  // A tile's signs are generated together.
  SZMOD_INLINE static int get_cpu_strip_size() { return kTileSize; }
  SZMOD_INLINE static uintptr_t get_addresses(const Tile&) { return 0; }

  template <class Block, class Strip, class Values, class Box, class Fragment>
  SZMOD_KERNEL void operator()(const Block& block, Shared& shared, const Tile& tile,
                               const Strip& strip, const Values& x, const Box& box,
                               Fragment& gradient) const {
    using S = std::remove_cvref_t<decltype(x[0])>;
    strip.for_each([&](int i, int) { gradient[i] = 0; });
    SZMOD_NO_UNROLL
    for (int64_t batch_start = 0; batch_start < direction_count; batch_start += kMaxBatchSize) {
      const int batch_size = int(min(direction_count - batch_start, int64_t(kMaxBatchSize)));
      Vec<T, kMaxBatchSize> factors;
      SZMOD_UNROLL
      for (int k = 0; k < kMaxBatchSize; ++k)
        factors[k] = k < batch_size ? coefficients[batch_start + k] : T(0);
      // The signs of a single batch serve all the strips of the tile.
      if (direction_count > kMaxBatchSize) block.sync();
      if (direction_count > kMaxBatchSize || strip.offset == 0)
        generate_signs(block, rng_key, tile, first_direction + batch_start, batch_size,
                       shared.words);
      const auto add_directions = [&](auto unrolled_count) {
        strip.template for_each_in_rows<kSignWords>([&](int i, int bit, int word) {
          SZMOD_UNROLL
          for (int k = 0; k < decltype(unrolled_count)::value; ++k) {
            gradient[i] += apply_sign(
                factors[k], shared.words[min(k, batch_size - 1) * kSignWords + word], bit);
          }
        });
      };
      batch_size == 1 ? add_directions(std::integral_constant<int, 1>{})
                      : add_directions(std::integral_constant<int, kMaxBatchSize>{});
    }
    const StepSizeRule<Real<S>> step_size_rule(tile.segment.settings);
    strip.for_each([&](int i, int) {
      const Real<S> value = widen(x[i]), step_size = step_size_rule.evaluate(value, box[i]);
      const T width = widen(perturb_value<S>(value, step_size, box[i])) -
                      widen(perturb_value<S>(value, -step_size, box[i]));
      gradient[i] = width > 0 ? divide_approximately(2 * gradient[i], width) : T(0);
    });
  }
};

}  // namespace szmod
