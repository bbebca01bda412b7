// Products with a tile of an M x k Jacobian, a few rows in each pass.
#pragma once

#include "szmod/kernels/tiles.h"

namespace szmod {

template <class T>
struct Rows {
  const T* data;
  int count;
  int64_t stride;

  SZMOD_INLINE const T* get_row(int i) const { return data + i * stride; }
  SZMOD_INLINE Rows slice_from_column(int64_t column) const {
    return {data + column, count, stride};
  }
  SZMOD_INLINE uintptr_t get_addresses() const { return merge_addresses(data, get_row(count > 1)); }

  // How many columns to finish before taking more. A CPU streams a few rows that exceed its cache
  // faster if all passes over them advance together.
  SZMOD_INLINE int get_cpu_strip_size() const {
    return count <= 4 && stride >= (1 << 20) ? 128 : kTileSize;
  }

  // The fragments of `Count` rows from `first` on.
  template <int Count, class Strip>
  SZMOD_KERNEL auto load(const Strip& strip, int first) const {
    Vec<decltype(strip.load(data)), Count> fragments;
    SZMOD_UNROLL
    for (int k = 0; k < Count; ++k) fragments[k] = strip.load(get_row(first + k));
    return fragments;
  }
};

// Calls visit(first row, integral_constant<rows>) for groups of at most three rows.
template <class Visit>
SZMOD_KERNEL void for_each_row_group(int count, Visit visit) {
  int first = 0;
  SZMOD_NO_UNROLL
  for (; first + 3 <= count; first += 3) visit(first, std::integral_constant<int, 3>{});
  if (count - first == 2) visit(first, std::integral_constant<int, 2>{});
  if (count - first == 1) visit(first, std::integral_constant<int, 1>{});
}

// out = rows^T coefficients, added to what the fragment `out` holds if `accumulate`.
template <class Strip, class T, class Fragment>
SZMOD_KERNEL void combine_rows(const Strip& strip, Rows<T> rows, const double* coefficients,
                               Fragment& out, bool accumulate = false) {
  for_each_row_group(rows.count, [&](int first, auto row_count) {
    constexpr int kCount = decltype(row_count)::value;
    const auto fragments = rows.template load<kCount>(strip, first);
    Vec<T, kCount> factors;
    for (int k = 0; k < kCount; ++k) factors[k] = T(coefficients[first + k]);
    const auto combine_column = [&](int i) {
      T total = factors[0] * fragments[0][i];
      SZMOD_UNROLL
      for (int k = 1; k < kCount; ++k) total += factors[k] * fragments[k][i];
      return total;
    };
    if (first == 0 && !accumulate) {
      strip.for_each([&](int i, int) { out[i] = combine_column(i); });
    } else {
      strip.for_each([&](int i, int) { out[i] += combine_column(i); });
    }
  });
}

// totals[row] += the sum over the strip of term(a's entry, b's entry, index in a fragment).
template <class Block, class Strip, class T, class Term>
SZMOD_KERNEL void add_row_sums(const Block& block, const Strip& strip, Rows<T> a, Rows<T> b,
                               double* totals, Term term) {
  for_each_row_group(a.count, [&](int first, auto row_count) {
    constexpr int kCount = decltype(row_count)::value;
    // The compiler removes the loads that `term` does not use.
    const auto a_rows = a.template load<kCount>(strip, first),
               b_rows = b.template load<kCount>(strip, first);
    const auto sums = strip.template sum<T, kCount>([&](int i) {
      Vec<T, kCount> terms;
      SZMOD_UNROLL
      for (int k = 0; k < kCount; ++k) terms[k] = term(a_rows[k][i], b_rows[k][i], i);
      return terms;
    });
    if (!block.is_thread_zero()) return;
    for (int k = 0; k < kCount; ++k) totals[first + k] += sums[k];
  });
}

}  // namespace szmod
