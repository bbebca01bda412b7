// Finite differences along one coordinate: the step size, the stencil and its weights.
#pragma once

#include "szmod/settings.h"
#include "szmod/storage.h"

namespace szmod {

template <class T>
struct StepSizeRule {
  T absolute, relative, resolution;
  T min_cap;  // a user's step size has no relative part, and is not capped

  SZMOD_INLINE explicit StepSizeRule(const Settings& settings)
      : absolute(T(settings.step_size)),
        relative(T(settings.relative_step_size)),
        resolution(T(settings.resolution)),
        min_cap(relative > 0 ? 0 : absolute) {}

  SZMOD_INLINE T evaluate(T x, Interval<T> box) const {
    // A narrow box indicates the variable's scale.
    const T cap = max(min_cap, (box.high - box.low) / 64);
    return max(min(absolute, cap), relative * std::fabs(x));
  }

  SZMOD_INLINE bool has_underflow(T x, Interval<T> box) const {
    const T min_step_size = resolution * std::fabs(x);
    return evaluate(x, box) < (box.low < box.high ? min_step_size : T(0));
  }
};

// The value of type S nearest to x + offset inside the box.
template <class S, class T = Real<S>>
SZMOD_INLINE S perturb_value(T x, T offset, Interval<T> box) {
  return narrow<S>(clamp(x + offset, box.low, box.high));
}

// +max_offset if that stays in the box, else the longest feasible offset toward the farther bound.
template <class T>
SZMOD_INLINE T choose_feasible_offset(T x, T max_offset, Interval<T> box) {
  const T distance_to_high = box.high - x, distance_to_low = x - box.low;
  return (distance_to_high >= max_offset) | (distance_to_high >= distance_to_low)
             ? min(max_offset, distance_to_high)
             : -min(max_offset, distance_to_low);
}

// The values that a coordinate takes in its probes. Near a bound both lie on the same side.
template <class S, bool IsCentral, class T = Real<S>>
SZMOD_INLINE Vec<T, 1 + IsCentral> compute_stencil(T x, T step_size, Interval<T> box) {
  if constexpr (IsCentral) {
    const bool is_interior = (box.high - x >= step_size) & (x - box.low >= step_size);
    const T far_offset = choose_feasible_offset(x, 2 * step_size, box);
    return {widen(perturb_value<S>(x, is_interior ? step_size : far_offset / 2, box)),
            widen(perturb_value<S>(x, is_interior ? -step_size : far_offset, box))};
  } else {
    return {widen(perturb_value<S>(x, choose_feasible_offset(x, step_size, box), box))};
  }
}

// The partial derivative is the sum over a coordinate's probes of weight * (F(probe) - F(x)). The
// offsets are those after rounding; for a variable fixed by its bounds, offset and weight are zero.
template <class T>
SZMOD_INLINE Vec<T, 1> compute_stencil_weights(T x, Vec<T, 1> perturbed) {
  const T offset = perturbed[0] - x;
  return {offset != 0 ? 1 / offset : T(0)};
}

// The derivative at x of the parabola through three points, or of the line if two coincide.
template <class T>
SZMOD_INLINE Vec<T, 2> compute_stencil_weights(T x, Vec<T, 2> perturbed) {
  const T a = perturbed[0] - x, b = perturbed[1] - x;
  const bool are_distinct = (a != 0) & (b != 0) & (a != b);
  const T secant_weight = compute_stencil_weights(x, Vec<T, 1>{perturbed[1]})[0];
  return {are_distinct ? b / a / (b - a) : T(0), are_distinct ? a / b / (a - b) : secant_weight};
}

// Whether x is at a bound, and a step along -gradient would cross it.
template <class T>
SZMOD_INLINE bool is_blocked(T x, T gradient, Interval<T> box) {
  return ((x <= box.low) & (gradient > 0)) | ((x >= box.high) & (gradient < 0));
}

}  // namespace szmod
