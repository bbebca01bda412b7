// One coordinate's finite differences in the fused loop, for all the samples of a step.
#pragma once

#include "szmod/kernels/tiles.h"
#include "szmod/objective_calls.h"
#include "szmod/stencil.h"

namespace szmod {

// Calls visit(flag). The CPU gets it as a constant, since a branch would keep a loop from being
// vectorized; a GPU takes the branch, and compiles the objective once.
template <class Visit>
SZMOD_KERNEL auto dispatch_flag(bool flag, Visit visit) {
  if constexpr (kOnGpu) {
    return visit(flag);
  } else {
    return flag ? visit(std::true_type{}) : visit(std::false_type{});
  }
}

template <class Objective>
struct Differentiator {
  using T = ScalarOf<Objective>;
  static constexpr int M = Objective::kObjectives;

  Objective objective;
  Samples<T> samples;
  StepSizeRule<T> step_size_rule;
  ArrayBox<T> box;
  int64_t size;
  T* table;  // for each side: the perturbed values, then the deltas (samples x M x d)

  SZMOD_INLINE static int64_t get_table_size(int64_t size, int sample_count, bool is_central) {
    return HasBatchedDeltas<Objective> ? (1 + is_central) * (1 + sample_count * M) * size : 0;
  }

  // Must come before `differentiate`.
  template <class Group, class Flag>
  SZMOD_KERNEL void fill_table(const Group& group, Flag is_central) const {
    if constexpr (HasBatchedDeltas<Objective>) {
      const int64_t side_size = get_table_size(size, samples.count, false);
      group.each(size, 4, [*this, is_central, side_size](int64_t j) {
        const Vec<T, 2> perturbed = get_perturbed_values(is_central, j);
        for (int side = 0; side <= is_central; ++side)
          table[side * side_size + j] = perturbed[side];
      });
      for (int side = 0; side <= is_central; ++side) {
        T* perturbed = table + side * side_size;
        objective.compute_all_deltas(group, samples.get_context(0), samples.count, perturbed,
                                     perturbed + size);
      }
    }
  }

  // Column j of each sample's Jacobian.
  template <class Lanes, class CentralFlag, class SampleFlag>
  SZMOD_KERNEL DeltasOf<Objective> differentiate(const Lanes& lanes, CentralFlag is_central,
                                                 SampleFlag has_one_sample, int64_t j) const {
    const T x = samples.x[j];
    const Vec<T, 2> perturbed = get_perturbed_values(is_central, j);
    const Vec<T, 2> weights =
        is_central ? compute_stencil_weights(x, perturbed)
                   : Vec<T, 2>{compute_stencil_weights(x, Vec<T, 1>{perturbed[0]})[0]};
    DeltasOf<Objective> columns{};
    const int side_count = 1 + is_central;
    SZMOD_UNROLL_ON_CPU
    for (int side = 0; side < side_count; ++side) {
      // Indexing with `side` would move these arrays from a GPU's registers to its stack.
      const T weight = side ? weights[1] : weights[0];
      const auto deltas =
          get_deltas(lanes, has_one_sample, side, j, side ? perturbed[1] : perturbed[0]);
      SZMOD_UNROLL
      for (int i = 0; i < kMaxSamples * M; ++i) {
        T& entry = columns[i / M][i % M];
        entry = (side ? entry : T(-0.0)) + weight * deltas[i / M][i % M];
      }
    }
    return columns;
  }

 private:
  template <class Flag>
  SZMOD_KERNEL Vec<T, 2> get_perturbed_values(Flag is_central, int64_t j) const {
    const T x = samples.x[j], step_size = step_size_rule.evaluate(x, box[j]);
    return is_central ? compute_stencil<T, true>(x, step_size, box[j])
                      : Vec<T, 2>{compute_stencil<T, false>(x, step_size, box[j])[0]};
  }

  template <class Lanes, class Flag>
  SZMOD_KERNEL DeltasOf<Objective> get_deltas(const Lanes& lanes, Flag has_one_sample, int side,
                                              int64_t j, T perturbed) const {
    if constexpr (HasBatchedDeltas<Objective>) {
      const T* first = table + side * get_table_size(size, samples.count, false) + size + j;
      DeltasOf<Objective> deltas;
      SZMOD_UNROLL
      for (int i = 0; i < kMaxSamples * M; ++i) {
        deltas[i / M][i % M] = first[(has_one_sample ? i % M : i) * size];
      }
      return deltas;
    } else {
      return compute_deltas(objective, lanes, samples, has_one_sample, j, perturbed);
    }
  }
};

}  // namespace szmod
