// A group (szmod/group.h) on a GPU: its loops, written once for each set of cuda/threads.h.
#pragma once

#include "cuda/threads.h"
#include "szmod/group.h"

namespace szmod {

struct Add {
  static constexpr double kIdentity = 0;
  template <class T>
  SZMOD_KERNEL T operator()(T a, T b) const {
    return a + b;
  }
};

// Like torch's, these two propagate NaN.
struct Maximum {
  static constexpr double kIdentity = -INFINITY;
  template <class T>
  SZMOD_KERNEL T operator()(T a, T b) const {
    return a < b || b != b ? b : a;
  }
};

struct Minimum {
  static constexpr double kIdentity = INFINITY;
  template <class T>
  SZMOD_KERNEL T operator()(T a, T b) const {
    return b < a || b != b ? b : a;
  }
};

// A matrix of terms, each of whose rows is reduced.
struct RowShape {
  int64_t row_count, length;
  bool is_row_major;  // whether the terms of one row are adjacent in memory
  // Several segments share a long row, each with a partial result.
  int segment_count = 1;
};

template <class Threads>
class CudaGroup : public Threads {
 public:
  using Threads::get_rank;
  using Threads::get_size;
  using Threads::Threads;

  SZMOD_KERNEL bool is_thread_zero() const { return get_rank() == 0; }

  SZMOD_KERNEL auto get_local_group() const {
    if constexpr (std::is_same_v<Threads, GridThreads>) {
      return CudaGroup<BlockThreads>{};
    } else {
      return *this;
    }
  }

  // The calling thread's subgroup, if `item_count` items share the group's threads and each can use
  // up to `max_size` of them.
  SZMOD_KERNEL CudaGroup<LaneThreads> split(int64_t item_count, int max_size) const {
    const int log2_available = floor_log2(get_size()) - ceil_log2(item_count);
    return CudaGroup<LaneThreads>(clamp(log2_available, 0, floor_log2(max_size)));
  }

  template <class Body>
  SZMOD_KERNEL void each(int64_t count, Body body) const {
    SZMOD_NO_UNROLL
    for (int64_t i = get_rank(); i < count; i += get_size()) body(i);
  }

  template <class Body>
  SZMOD_KERNEL void each(int64_t count, int64_t, Body body) const {
    each(count, body);
  }

  template <class T, int K, class Terms>
  SZMOD_KERNEL Vec<double, K> sum(int64_t count, Terms terms) const {
    const auto totals =
        this->all_reduce(accumulate<T, K, 1>(get_rank(), count, get_size(), Add{}, terms), Add{});
    Vec<double, K> result;
    SZMOD_UNROLL
    for (int k = 0; k < K; ++k) result[k] = totals[k];
    return result;
  }

  template <class T, int K, class Terms>
  SZMOD_KERNEL Vec<double, K> sum(int64_t count, int64_t, Terms terms) const {
    return sum<T, K>(count, terms);
  }

  template <class T, class Value>
  SZMOD_KERNEL T reduce_max(int64_t count, Value value) const {
    const auto terms = [&](int64_t i) { return Vec<T, 1>{T(value(i))}; };
    return T(this->all_reduce(accumulate<T, 1, 1>(get_rank(), count, get_size(), Maximum{}, terms),
                              Maximum{})[0]);
  }

  template <class T, class Value>
  SZMOD_KERNEL T reduce_max_nonnegative(int64_t count, Value value) const {
    return max(reduce_max<T>(count, value), T(0));
  }

  template <class T, class Value>
  SZMOD_KERNEL T reduce_max_nonnegative(int64_t count, int64_t, Value value) const {
    return reduce_max_nonnegative<T>(count, value);
  }

  template <class T, class Term>
  SZMOD_KERNEL void write_row_sums(int64_t row_count, int64_t length, T* out, Term term) const {
    sum_rows<T, 1, 8>(
        {row_count, length, true}, [&](int64_t row, int64_t i) { return Vec<T, 1>{term(row, i)}; },
        [&](int64_t row, Vec<T, 1> total) { out[row] = total[0]; });
  }

  template <class T, int K, int Unroll, class Terms, class Store>
  SZMOD_KERNEL void sum_rows(RowShape shape, Terms terms, Store store) const {
    reduce_rows<T, K, Unroll>(shape, Add{}, terms,
                              [&](int64_t row, int, Vec<T, K> totals) { store(row, totals); });
  }

  // As many segments as keep the group busy.
  SZMOD_KERNEL RowShape split_rows(RowShape shape, int max_segment_count) const {
    const int thread_count = int(shape.row_count) << get_max_log2_lanes(shape);
    shape.segment_count = clamp(get_size() / thread_count, 1, max_segment_count);
    return shape;
  }

  // Calls store(row, segment, the merged terms(row, i)) in one thread. Some lanes of a warp take
  // each segment, and each lane requests `Unroll` terms at once.
  template <class T, int K, int Unroll, class Merge, class Terms, class Store>
  SZMOD_KERNEL void reduce_rows(RowShape shape, Merge merge, Terms terms, Store store) const {
    const int64_t item_count = shape.row_count * shape.segment_count;
    const int log2_size = floor_log2(get_size());
    // Long rows take many lanes even if threads are scarce, for coalesced loads.
    const int log2_coalesced = shape.is_row_major ? floor_log2(shape.length / 8 + 1) : 0;
    const int log2_requested = shape.segment_count > 1
                                   ? kLog2WarpSize
                                   : max(log2_size - ceil_log2(item_count), log2_coalesced);
    const int log2_lanes = min(log2_requested, min(log2_size, get_max_log2_lanes(shape)));
    const LaneThreads lanes(log2_lanes);
    SZMOD_NO_UNROLL
    for (int64_t item = get_rank() >> log2_lanes; item < item_count;
         item += get_size() >> log2_lanes) {
      const int segment = shape.segment_count > 1 ? uint32_t(item) / uint32_t(shape.row_count) : 0;
      const int64_t row = item - segment * shape.row_count;
      const auto totals = lanes.all_reduce(
          accumulate<T, K, Unroll>((segment << log2_lanes) + lanes.get_rank(), shape.length,
                                   shape.segment_count << log2_lanes, merge,
                                   [&](int64_t i) { return terms(row, i); }),
          merge);
      if (lanes.get_rank() == 0) store(row, segment, totals);
    }
  }

 private:
  // With column-major terms a warp takes at least four rows, so that it uses full memory sectors.
  SZMOD_KERNEL static int get_max_log2_lanes(RowShape shape) {
    return min(ceil_log2(shape.length), shape.is_row_major ? kLog2WarpSize : kLog2WarpSize - 2);
  }

  template <class T, int K, int Unroll, class Merge, class Terms>
  SZMOD_KERNEL static Vec<T, K> accumulate(int64_t first, int64_t end, int stride, Merge merge,
                                           Terms terms) {
    Vec<T, K> totals;
    SZMOD_UNROLL
    for (int k = 0; k < K; ++k) totals[k] = T(Merge::kIdentity);
    SZMOD_NO_UNROLL
    while (first + (Unroll - 1) * stride < end)
      add_terms<Unroll>(totals, first, stride, merge, terms);
    add_remainder<Unroll / 2>(totals, first, end, stride, merge, terms);
    return totals;
  }

  template <int Count, class Totals, class Merge, class Terms>
  SZMOD_KERNEL static void add_remainder(Totals& totals, int64_t first, int64_t end, int stride,
                                         Merge merge, Terms terms) {
    if constexpr (Count > 0) {
      if (first + (Count - 1) * stride < end) add_terms<Count>(totals, first, stride, merge, terms);
      add_remainder<Count / 2>(totals, first, end, stride, merge, terms);
    }
  }

  // All the terms start before the first is used, so that their loads overlap. `terms` may do only
  // the loads, and return a function that does the rest.
  template <int Count, class T, int K, class Merge, class Terms>
  SZMOD_KERNEL static void add_terms(Vec<T, K>& totals, int64_t& first, int stride, Merge merge,
                                     Terms terms) {
    const auto pending = terms(first);
    first += stride;
    if constexpr (Count > 1) add_terms<Count - 1>(totals, first, stride, merge, terms);
    Vec<T, K> item;
    if constexpr (std::is_convertible_v<decltype(pending), Vec<T, K>>) {
      item = pending;
    } else {
      item = pending();
    }
    SZMOD_UNROLL
    for (int k = 0; k < K; ++k) totals[k] = merge(totals[k], item[k]);
  }
};

using LaneGroup = CudaGroup<LaneThreads>;
using ThreadBlock = CudaGroup<BlockThreads>;
using BlockGroup = CudaGroup<GridThreads>;

// The group of a CppObjective whose methods are not templates (docs/compile.md).
using Team = ThreadBlock;

}  // namespace szmod
