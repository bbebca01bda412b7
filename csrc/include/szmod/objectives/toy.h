// The two-variable, two-objective function szmod.problems.Toy, averaged over the rows z.
#pragma once

#include "szmod/objective.h"

namespace szmod {

template <class T>
struct Toy {
  using Scalar = T;
  static constexpr int kObjectives = 2;

  T shift_sign, quadratic_weight;

  SZMOD_INLINE int64_t point_cache_size() const { return 0; }
  SZMOD_INLINE int64_t sample_cache_size() const { return 4; }  // the mean row, then F(x, z)
  SZMOD_INLINE int64_t probe_cost() const { return 100; }

  template <class Group>
  SZMOD_KERNEL Vec<T, 2> evaluate_base_point(const Group& group, const Samples<T>& samples) const {
    samples.write_means(group);
    group.sync();
    group.each(samples.count, [&](int64_t sample) {
      T* cache = samples.get_context(sample).sample_cache;
      const Vec<T, 2> values = evaluate(*this, samples.x[0], samples.x[1], cache);
      cache[2] = values[0];
      cache[3] = values[1];
    });
    group.sync();
    const T* cache = samples.get_context(samples.count - 1).sample_cache;
    return {cache[2], cache[3]};
  }

  SZMOD_KERNEL Vec<T, 2> change(const EvaluationContext<T>& context, int64_t j, T perturbed) const {
    const T* cache = context.sample_cache;
    const Vec<T, 2> values = evaluate(*this, j == 0 ? perturbed : context.x[0],
                                      j == 1 ? perturbed : context.x[1], cache);
    return {values[0] - cache[2], values[1] - cache[3]};
  }

  // `toy` is passed by value, as its address would put it on a GPU thread's stack.
  SZMOD_OUTLINED static Vec<T, 2> evaluate(Toy toy, T x1, T x2, const T* z) {
    const T gate = std::tanh(x2 / 2);
    if (gate > 0) {
      const T shift = std::tanh(-x2);
      return {gate * compute_log_distance((-x1 - 7) / 2 - shift),
              gate * compute_log_distance((-x1 + 3) / 2 + toy.shift_sign * shift + 2)};
    }
    const T common_term = toy.quadratic_weight * (x2 + 1) * (x2 + 1) / 10 - 20 - T(5.5) * z[1] * x2;
    const T left = x1 - T(3.5), right = x1 + T(3.5), noise = 2 * z[0] * x1;
    return {-gate * (left * left / 10 + common_term - noise),
            -gate * (right * right / 10 + common_term + noise)};
  }

  SZMOD_INLINE static T compute_log_distance(T distance) {
    return std::log(max(std::fabs(distance), T(5e-6))) + 6;
  }
};

}  // namespace szmod
