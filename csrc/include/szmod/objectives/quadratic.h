// f_m(x, z) = b1_m x^T A x / 2 - b2_m z^T x, for a symmetric A, averaged over the rows z.
#pragma once

#include "szmod/objective.h"

namespace szmod {

template <class T, int M>
struct Quadratic {
  using Scalar = T;
  static constexpr int kObjectives = M;

  const T *matrix, *diagonal;
  Vec<T, M> b1, b2;
  int64_t size;

  SZMOD_INLINE int64_t point_cache_size() const { return size; }   // A x
  SZMOD_INLINE int64_t sample_cache_size() const { return size; }  // the mean row
  SZMOD_INLINE int64_t probe_cost() const { return 4; }

  SZMOD_INLINE Workload get_base_workload() const {
    return {size * clamp<int64_t>(size / 8, 1, 32), 2 * size * size};
  }

  template <class Group>
  SZMOD_KERNEL Vec<T, M> evaluate_base_point(const Group& group, const Samples<T>& samples) const {
    const T *entries = matrix, *x = samples.x;
    const int64_t stride = size;
    samples.write_means(group);
    group.template write_row_sums<T>(size, size, samples.point_cache, [=](int64_t row, int64_t i) {
      return entries[row * stride + i] * x[i];
    });
    group.sync();
    return {};
  }

  SZMOD_INLINE Vec<T, M> get_value_terms(const EvaluationContext<T>& context, int64_t j) const {
    return combine_terms(context.x[j] * context.point_cache[j] / 2,
                         context.x[j] * context.sample_cache[j]);
  }

  // Perturbing x[j] by h adds exactly h (A x)[j] + h^2 A[j][j] / 2 to x^T A x / 2.
  SZMOD_INLINE Vec<T, M> change(const EvaluationContext<T>& context, int64_t j, T perturbed) const {
    const T h = perturbed - context.x[j];
    return combine_terms(h * (context.point_cache[j] + h * diagonal[j] / 2),
                         h * context.sample_cache[j]);
  }

  SZMOD_INLINE Vec<T, M> combine_terms(T quadratic, T linear) const {
    Vec<T, M> values;
    SZMOD_UNROLL
    for (int k = 0; k < M; ++k) values[k] = b1[k] * quadratic - b2[k] * linear;
    return values;
  }
};

}  // namespace szmod
