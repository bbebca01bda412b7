// The sums over coordinates that weight rules need, and the rules' use of them.
//
// Each block adds up a fixed range of the tiles, and one block adds their partial sums in a fixed
// order, so the result does not depend on how many threads there are.
#pragma once

#include "szmod/kernels/gram.h"
#include "szmod/kernels/rows.h"
#include "szmod/rules.h"
#include "szmod/stencil.h"

namespace szmod {

// mask[j] = 0 where x[j] is at a bound that the weighted descent direction crosses, else 1.
template <class T>
struct MarkFree {
  using Shared = EmptyShared;
  Rows<T> first_jacobian, second_jacobian;
  const double* weights;
  T* mask;

  template <class Block, class S, class Box>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, const Tile& tile, S* x, Box box) const {
    const Rows<T> a = first_jacobian.slice_from_column(tile.column),
                  b = second_jacobian.slice_from_column(tile.column);
    T* out = mask + tile.column;
    const uintptr_t addresses =
        merge_addresses(x, out) | box.get_addresses() | a.get_addresses() | b.get_addresses();
    for_each_strip<S, T>(block, tile.size, addresses, kTileSize, [&](const auto& strip) {
      const auto values = strip.load(x);
      const auto bounds = box.load(strip);
      // It holds the gradient until the mask replaces it.
      auto result = strip.make_output(out);
      SZMOD_NO_UNROLL
      for (int sweep = 0; sweep <= (b.data != a.data); ++sweep) {
        combine_rows(strip, sweep ? b : a, weights, result, sweep);
      }
      strip.for_each([&](int i, int) {
        result[i] = is_blocked(widen(values[i]), Real<S>(result[i]), bounds[i]) ? T(0) : T(1);
      });
      strip.store(out, result);
    });
  }
};

enum class SumKind {
  kSquares,         // each row's squared norm, averaged over both sweeps
  kWeightGradient,  // J1 J2^T coefficients
  kGram,            // the lower half of the Gram matrix of the mean of both sweeps
};

SZMOD_INLINE int64_t count_sums(SumKind sum_kind, int objective_count) {
  return sum_kind == SumKind::kGram ? int64_t(objective_count) * objective_count : objective_count;
}

template <class T>
struct SumArguments {
  Rows<T> first_jacobian, second_jacobian;
  const T* mask;  // may be null
  const double* coefficients;
  int64_t columns_per_block;
  double* partial_sums;  // blocks x count_sums
};

template <class T, SumKind Kind>
struct SumTiles : SumArguments<T> {
  using Shared = EmptyShared;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t block_index) const {
    const int64_t count = count_sums(Kind, this->first_jacobian.count);
    double* totals = this->partial_sums + block_index * count;
    block.each(count, [=](int64_t i) { totals[i] = 0; });
    block.sync();
    const int64_t begin = block_index * this->columns_per_block;
    const int64_t end = min(begin + this->columns_per_block, this->first_jacobian.stride);
    for (int64_t column = begin; column < end; column += kTileSize) {
      const Rows<T> a = this->first_jacobian.slice_from_column(column),
                    b = this->second_jacobian.slice_from_column(column);
      const T* mask = this->mask ? this->mask + column : nullptr;
      const int size = int(min(end - column, int64_t(kTileSize)));
      if constexpr (Kind == SumKind::kGram) {
        add_mean_gram(block, a, b, mask, size, totals);
      } else {
        const uintptr_t addresses = a.get_addresses() | b.get_addresses() | merge_addresses(mask);
        for_each_strip<T>(block, size, addresses, a.get_cpu_strip_size(),
                          [&](const auto& strip) { add_strip(block, strip, a, b, mask, totals); });
      }
    }
  }

  template <class Block, class Strip>
  SZMOD_KERNEL void add_strip(const Block& block, const Strip& strip, Rows<T> a, Rows<T> b,
                              const T* mask, double* totals) const {
    auto factors = strip.template make_buffer<T>();
    if constexpr (Kind == SumKind::kSquares) {
      strip.for_each([&](int i, int) { factors[i] = T(0.5); });
    } else {
      combine_rows(strip, b, this->coefficients, factors);
    }
    if (mask) {
      const auto masks = strip.load(mask);
      strip.for_each([&](int i, int) { factors[i] *= masks[i]; });
    }
    add_row_sums(block, strip, a, b, totals, [&](T a_entry, T b_entry, int i) {
      const T term = factors[i] * a_entry;
      return Kind == SumKind::kSquares ? term * a_entry + factors[i] * b_entry * b_entry : term;
    });
  }

  template <class Block>
  SZMOD_KERNEL static void add_mean_gram(const Block& block, Rows<T> a, Rows<T> b, const T* mask,
                                         int size, double* totals) {
    const auto get_mean = [=](int k, int64_t i) {
      return (double(a.get_row(k)[i]) + b.get_row(k)[i]) / 2;
    };
    if (mask) {
      add_gram(block, a.count, size, totals,
               [=](int k, int64_t i) { return get_mean(k, i) * mask[i]; });
    } else if (a.data != b.data) {
      add_gram(block, a.count, size, totals, get_mean);
    } else {
      add_gram(block, a.count, size, totals,
               [=](int k, int64_t i) { return double(a.get_row(k)[i]); });
    }
  }
};

// Adds the blocks' partial sums and gives them to the rule: kSquares comes first, and copies
// `state` to `proposed_state`. Sums that overflowed leave coefficients of NaN, which the host
// detects before it updates x.
struct ApplyRule {
  using Shared = EmptyShared;
  SumKind sum_kind;
  Rule rule;
  int objective_count;
  const double* state;
  double* proposed_state;
  double* partial_sums;
  int64_t block_count;
  double scale;
  double* min_norm_work;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t) const {
    if (sum_kind == SumKind::kSquares) {
      block.each(RuleState::get_size(objective_count),
                 [&](int64_t i) { proposed_state[i] = state[i]; });
    }
    const int64_t count = count_sums(sum_kind, objective_count);
    double* totals = partial_sums;
    block.template write_row_sums<double>(
        count, block_count, totals,
        [=](int64_t i, int64_t source_block) { return totals[source_block * count + i]; });
    block.sync();
    const double max_total = block.template reduce_max_nonnegative<double>(
        count, [&](int64_t i) { return abs_or_infinity(totals[i] *= scale); });
    const RuleState next_state(proposed_state, objective_count);
    if (!is_finite(max_total)) {
      block.each(objective_count, [&](int64_t k) { next_state.get_coefficients()[k] = NAN; });
    } else if (sum_kind == SumKind::kGram) {
      next_state.solve_min_norm(block, rule, totals, min_norm_work);
    } else if (block.is_thread_zero()) {
      sum_kind == SumKind::kSquares ? next_state.update_coefficients(rule, totals)
                                    : next_state.update_weights(rule, totals);
    }
  }
};

}  // namespace szmod
