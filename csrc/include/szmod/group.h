// A group: the threads that run one instance of a kernel. Kernels are templates over it.
//
// On the CPU it is one thread with vector loops (cpu/group.h). On a GPU it is some lanes of a warp,
// a block, or several blocks (cuda/group.h). Every thread of a group must call each of these:
//   each(count, body)                        body(i); item i always goes to the same thread
//   sync()                                   makes every thread's writes visible to the others
//   sum<T, K>(count, terms)                  the K sums of terms(i) in every thread; implies sync()
//   reduce_max<T>(count, value)              the same for the maximum of value(i)
//   reduce_max_nonnegative<T>(count, value)  a faster reduce_max, if no value(i) is negative
//   write_row_sums<T>(row_count, length, out, term)     out[row] = the sum of term(row, i)
//   get_local_group()                        the threads that share one `Kernel::Shared`
// With a `cost` for each item after `count`, a loop on the CPU may use torch's thread pool.
#pragma once

#include "szmod/portable.h"

namespace szmod {

struct EmptyShared {};

// What one instance of a kernel does. The device chooses the size of its group from this.
struct Workload {
  int64_t width;       // items in the widest loop
  int64_t phase_cost;  // operations between two barriers
  int64_t phase_count = 1;
  int64_t workspace_bytes = 0;  // uninitialized memory that is private to the group
};

// The calling thread alone, for loops that are too short to divide.
struct SerialGroup {
  SZMOD_INLINE static constexpr int get_rank() { return 0; }
  SZMOD_INLINE static constexpr int get_log2_size() { return 0; }
  SZMOD_INLINE static constexpr bool is_thread_zero() { return true; }
  SZMOD_INLINE static void sync() {}

  template <class Body>
  SZMOD_KERNEL static void each(int64_t count, Body body) {
    for (int64_t i = 0; i < count; ++i) body(i);
  }

  template <class T, int K, class Terms>
  SZMOD_KERNEL static Vec<double, K> sum(int64_t count, Terms terms) {
    Vec<double, K> totals{};
    for (int64_t i = 0; i < count; ++i) {
      const Vec<T, K> item = terms(i);
      for (int k = 0; k < K; ++k) totals[k] += item[k];
    }
    return totals;
  }

  template <class T, int K, class Terms>
  SZMOD_KERNEL static Vec<double, K> sum(int64_t count, int64_t, Terms terms) {
    return sum<T, K>(count, terms);
  }

  template <class T, class Value>
  SZMOD_KERNEL static T reduce_max(int64_t count, Value value) {
    T result = -INFINITY;
    for (int64_t i = 0; i < count; ++i) result = max(result, T(value(i)));
    return result;
  }

  template <class T, class Value>
  SZMOD_KERNEL static T reduce_max_nonnegative(int64_t count, Value value) {
    return max(T(0), reduce_max<T>(count, value));
  }
};

}  // namespace szmod
