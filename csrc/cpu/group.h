// A group (szmod/group.h) on the CPU: one thread whose loops the compiler vectorizes.
//
// Loops that state a cost for each item may run on torch's threads. Sums always add fixed
// spans in a fixed order, so threads never change a result.
#pragma once

#include <limits>
#include <stdexcept>

#include "szmod/group.h"

// From torch's stable C interface; declared here so that kernels build without its headers.
extern "C" {
int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain_size,
                           void (*body)(int64_t, int64_t, void*), void* context);
}

#if defined(__clang__)
#define SZMOD_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define SZMOD_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace szmod {

// Operations below which waking another thread costs more than it saves.
constexpr int64_t kMinThreadCost = 1 << 15;

// Calls body(begin, end) on parts of [0, count), where each item takes `cost` operations.
template <class Body>
SZMOD_INLINE void parallel_for(int64_t count, int64_t cost, const Body& body) {
  // One copy of the body's code serves the serial and the parallel case.
  const auto call = [](int64_t begin, int64_t end, void* context) __attribute__((
                        noinline, noclone)) { (*static_cast<const Body*>(context))(begin, end); };
  void* context = const_cast<Body*>(&body);
  if (count < 2 || double(count) * double(cost) < 2 * kMinThreadCost)
    return call(0, count, context);
  if (torch_parallel_for(0, count, ceil_div(kMinThreadCost, cost), call, context) != 0) {
    throw std::runtime_error(
        "torch_parallel_for failed in a kernel; torch has logged the exception");
  }
}

class CpuGroup {
 public:
  static constexpr bool is_thread_zero() { return true; }
  static void sync() {}
  CpuGroup get_local_group() const { return {}; }

  template <class Body>
  SZMOD_INLINE static void each(int64_t count, Body body) {
    for_each_in_range(0, count, body);
  }

  template <class Body>
  SZMOD_INLINE static void each(int64_t count, int64_t cost, Body body) {
    parallel_for(ceil_div(count, kChunkSize), kChunkSize * cost, [=](int64_t first, int64_t last) {
      for_each_in_range(first * kChunkSize, min(last * kChunkSize, count), body);
    });
  }

  // For items that are vectors already, or large.
  template <class Body>
  SZMOD_INLINE static void for_each_parallel(int64_t count, int64_t cost, Body body) {
    parallel_for(count, cost, [=](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) body(i);
    });
  }

  // The sums of the K terms that each item gives.
  template <class T, int K, class Terms>
  SZMOD_INLINE static Vec<double, K> sum(int64_t count, Terms terms) {
    return sum_range<T, K>(0, count, terms);
  }

  template <class T, int K, class Terms>
  SZMOD_INLINE static Vec<double, K> sum(int64_t count, int64_t cost, const Terms& terms) {
    return reduce_parts(
        count, cost,
        [&](int64_t begin, int64_t end)
            __attribute__((flatten)) { return sum_range<T, K>(begin, end, terms); },
        [](Vec<double, K>& totals, const Vec<double, K>& part) { add_terms(totals, part); });
  }

  // Faster than reduce_max, since the bits of nonnegative values need no reordering.
  template <class T, class Value>
  SZMOD_INLINE static T reduce_max_nonnegative(int64_t count, Value value) {
    return reduce_max_range<T, false>(0, count, value);
  }

  template <class T, class Value>
  SZMOD_INLINE static T reduce_max_nonnegative(int64_t count, int64_t cost, const Value& value) {
    return reduce_parts(
        count, cost,
        [&](int64_t begin, int64_t end)
            __attribute__((flatten)) { return reduce_max_range<T, false>(begin, end, value); },
        [](T& result, T part) { result = max(result, part); });
  }

  template <class T, class Value>
  SZMOD_INLINE static T reduce_max(int64_t count, Value value) {
    return reduce_max_range<T, true>(0, count, value);
  }

  // out[row] = the sum of term(row, i) over i < length.
  template <class T, class Term>
  SZMOD_INLINE static void write_row_sums(int64_t row_count, int64_t length, T* out, Term term) {
    constexpr int kRowsPerPass = 4;
    parallel_for(ceil_div(row_count, kRowsPerPass), kRowsPerPass * length / 2,
                 [=](int64_t begin, int64_t end) {
                   for (int64_t pass = begin; pass < end; ++pass) {
                     // The last pass repeats its last row instead of missing ones.
                     Vec<int64_t, kRowsPerPass> row;
                     for (int k = 0; k < kRowsPerPass; ++k)
                       row[k] = min(pass * kRowsPerPass + k, row_count - 1);
                     const auto totals = sum_span<T, kRowsPerPass>(0, length, [=](int64_t i) {
                       return Vec<T, kRowsPerPass>{term(row[0], i), term(row[1], i),
                                                   term(row[2], i), term(row[3], i)};
                     });
                     for (int k = 0; k < kRowsPerPass; ++k) out[row[k]] = totals[k];
                   }
                 });
  }

 private:
  // Threads divide loops at multiples of kChunkSize, so an item is always vectorized or never.
  static constexpr int64_t kChunkSize = 64, kSpanSize = 2048;

  // The parts depend on `count` and `cost` only, and are merged in order.
  template <class ReduceRange, class Merge,
            class Result = std::invoke_result_t<ReduceRange, int64_t, int64_t>>
  SZMOD_INLINE static Result reduce_parts(int64_t count, int64_t cost, ReduceRange reduce_range,
                                          Merge merge) {
    constexpr int64_t kMaxParts = 32;
    const int64_t span = ceil_div(count, kMaxParts * kChunkSize) * kChunkSize;
    const int64_t size = max(span, cost < 256 ? kSpanSize / 4 : kChunkSize);
    const int64_t part_count = count <= size ? 1 : ceil_div(count, size);
    Result parts[kMaxParts];
    parallel_for(part_count, size * cost, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        parts[part] = reduce_range(part * size, min((part + 1) * size, count));
      }
    });
    for (int64_t part = 1; part < part_count; ++part) merge(parts[0], parts[part]);
    return parts[0];
  }

  // Compares the bits as integers, since a maximum of integers vectorizes.
  template <class T, bool IsSigned, class Value>
  __attribute__((flatten)) SZMOD_INLINE static T reduce_max_range(int64_t begin, int64_t end,
                                                                  Value value) {
    using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
    // The bits of negative numbers are in reverse order. This function is its own inverse.
    const auto reorder = [](Bits bits) {
      return IsSigned && bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
    };
    Bits result = reorder(bit_cast<Bits>(IsSigned ? T(-INFINITY) : T(0)));
    SZMOD_INDEPENDENT
    for (int64_t i = begin; i < end; ++i)
      result = max(result, reorder(bit_cast<Bits>(T(value(i)))));
    return bit_cast<T>(reorder(result));
  }

  // Short spans keep float32 sums accurate.
  template <class T, int K, class Terms>
  SZMOD_INLINE static Vec<double, K> sum_range(int64_t begin, int64_t end, Terms terms) {
    Vec<double, K> totals{};
    for (; begin < end; begin += kSpanSize) {
      add_terms(totals, sum_span<T, K>(begin, min(begin + kSpanSize, end), terms));
    }
    return totals;
  }

  template <class Body>
  __attribute__((flatten)) SZMOD_INLINE static void for_each_in_range(int64_t begin, int64_t end,
                                                                      Body body) {
    SZMOD_INDEPENDENT
    for (int64_t i = begin; i < end; ++i) body(i);
  }

  template <class Total, class T, int K>
  SZMOD_INLINE static void add_terms(Vec<Total, K>& totals, const Vec<T, K>& terms) {
    SZMOD_UNROLL
    for (int k = 0; k < K; ++k) totals[k] += terms[k];
  }

  // Adds one half to the other, in registers.
  template <class T, int Lanes>
  SZMOD_INLINE static T add_lanes(const void* lanes) {
    typedef T Half __attribute__((vector_size(sizeof(T) * Lanes / 2)));
    Half halves[2];
    memcpy(halves, lanes, sizeof halves);
    const Half sums = halves[0] + halves[1];
    if constexpr (Lanes == 2) {
      return sums[0];
    } else {
      return add_lanes<T, Lanes / 2>(&sums);
    }
  }

  // Each vector lane keeps its own sums, as the compiler may not reorder additions.
  template <class T, int K, class Terms>
  __attribute__((flatten)) SZMOD_INLINE static Vec<T, K> sum_span(int64_t begin, int64_t end,
                                                                  Terms terms) {
    constexpr int kLanes = kVectorBytes / sizeof(T);
    Vec<T, K> totals{};
    int64_t i = begin;
    if (end - begin >= kLanes) {
      // An initializer would become a string instruction, which is slow to start.
      T lanes[K][kLanes];
      SZMOD_UNROLL
      for (int k = 0; k < K; ++k) memset(lanes[k], 0, sizeof lanes[k]);
      for (; i + kLanes <= end; i += kLanes) {
        SZMOD_INDEPENDENT
        SZMOD_NO_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          const Vec<T, K> item = terms(i + lane);
          SZMOD_UNROLL
          for (int k = 0; k < K; ++k) lanes[k][lane] += item[k];
        }
      }
      SZMOD_UNROLL
      for (int k = 0; k < K; ++k) totals[k] = add_lanes<T, kLanes>(lanes[k]);
    }
    SZMOD_NO_UNROLL
    for (; i < end; ++i) add_terms(totals, terms(i));
    return totals;
  }
};

// The name of the group in the CppObjective contract (docs/compile.md).
using Team = CpuGroup;

}  // namespace szmod
