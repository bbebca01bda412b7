// The update of one variable.
#pragma once

#include "szmod/settings.h"

namespace szmod {

template <class T>
struct Adam {
  T beta1, beta2, one_minus_beta1, one_minus_beta2, learning_rate, inverse_bias_correction2;

  Adam() = default;

  SZMOD_INLINE explicit Adam(const Settings& settings)
      : beta1(T(settings.beta1)),
        beta2(T(settings.beta2)),
        one_minus_beta1(T(1 - settings.beta1)),
        one_minus_beta2(T(1 - settings.beta2)),
        learning_rate(
            T(settings.learning_rate / (1 - std::pow(settings.beta1, settings.update_count)))),
        inverse_bias_correction2(T(1 / (1 - std::pow(settings.beta2, settings.update_count)))) {}

  // Updates the moments and returns the update to subtract from the variable.
  SZMOD_INLINE T compute_update(T gradient, T& mean, T& mean_square) const {
    mean = beta1 * mean + one_minus_beta1 * gradient;
    mean_square = beta2 * mean_square + one_minus_beta2 * gradient * gradient;
    return learning_rate * mean / (std::sqrt(mean_square * inverse_bias_correction2) + T(1e-8));
  }
};

template <class T>
SZMOD_INLINE T apply_update(T x, T update, Interval<T> box) {
  // Adding zero turns an update of -0 into +0, which leaves even an x of -0 bit for bit.
  return clamp(x - (update + T(0)), box.low, box.high);
}

}  // namespace szmod
