#pragma once

#include "szmod/group.h"

namespace szmod {

// Euclidean projection onto the probability simplex; `out` may be `in`. Entries of -inf get zero.
// Michelot's iteration raises a threshold until the entries above it exceed it by one in total.
template <class Group, class T>
SZMOD_KERNEL void project_simplex(const Group& group, const T* in, int64_t size, T* out) {
  // Working relative to the largest entry keeps huge values from rounding away the 1.
  const double max_entry = group.template reduce_max<T>(size, [=](int64_t i) { return in[i]; });
  double threshold = -1;
  for (double support_size = double(size) + 1;;) {
    const auto sums = group.template sum<double, 2>(size, 4, [=](int64_t i) {
      const double entry = in[i] - max_entry;
      return Vec<double, 2>{entry > threshold ? entry : 0.0, entry > threshold ? 1.0 : 0.0};
    });
    if (sums[1] >= support_size || sums[1] == 0) break;
    support_size = sums[1];
    threshold = (sums[0] - 1) / support_size;
  }
  group.each(size, [=](int64_t i) { out[i] = T(max(0.0, (in[i] - max_entry) - threshold)); });
}

}  // namespace szmod
