// Uniform calls of an objective, whichever optional members of szmod/objective.h it has.
#pragma once

#include "szmod/objective.h"

namespace szmod {

template <class Objective>
using ScalarOf = typename Objective::Scalar;

template <class Objective>
using DeltasOf = Deltas<ScalarOf<Objective>, Objective::kObjectives>;

template <class Objective>
concept HasBatchedDeltas = Objective::kHasBatchedDeltas;

template <class Objective>
concept HasJointBasePoint =
    requires(const Objective objective, Samples<ScalarOf<Objective>> samples) {
      objective.evaluate_base_point(SerialGroup{}, samples);
    };

template <class Objective>
concept HasValueTerms = requires { &Objective::get_value_terms; };

template <class Objective>
concept HasJointDeltas = Objective::kMaxProbeLanes > 0;

template <class Objective, class T = ScalarOf<Objective>>
concept AcceptsAnyGroup =
    HasJointBasePoint<Objective> || requires(const Objective objective, const SerialGroup group,
                                             EvaluationContext<T> context, Batch<T> batch) {
      objective.prepare(group, context.x, context.sample_cache);
      objective.observe(group, context, batch);
      objective.values(group, context);
    };

// In Scalars.
template <class Objective>
SZMOD_INLINE int64_t get_cache_size(const Objective& objective, int sample_count) {
  return objective.point_cache_size() + sample_count * objective.sample_cache_size();
}

// The width and the total cost of one base point with its samples, and one probe of each variable.
template <class Objective>
Workload estimate_sweep_workload(const Objective& objective, int64_t size, int sample_count) {
  Workload workload{size, sample_count * size * objective.probe_cost()};
  if constexpr (HasJointDeltas<Objective>) workload.width *= Objective::kMaxProbeLanes;
  if constexpr (requires { objective.get_base_workload(); }) {
    const Workload base = objective.get_base_workload();
    workload.width = max(workload.width, base.width);
    workload.phase_cost += base.phase_cost;
  }
  return workload;
}

template <class Objective, class Group, class T>
SZMOD_KERNEL Samples<T> make_samples(const Objective& objective, const Group& group, const T* x,
                                     T* caches, Batch<T> first_batch, int sample_count) {
  if constexpr (HasBatchedDeltas<Objective>) {
    // Lanes past an array's end read its padding, and uninitialized values would slow all lanes.
    group.each(get_cache_size(objective, sample_count), [=](int64_t i) { caches[i] = 0; });
  }
  return {x,
          caches,
          caches + objective.point_cache_size(),
          objective.sample_cache_size(),
          first_batch,
          sample_count};
}

// Fills the caches for all threads of the group, and returns F(x, the last sample).
template <class Objective, class Group, class T>
SZMOD_KERNEL Vec<T, Objective::kObjectives> evaluate_base_point(const Objective& objective,
                                                                const Group& group,
                                                                const Samples<T>& samples) {
  if constexpr (HasJointBasePoint<Objective>) {
    return objective.evaluate_base_point(group, samples);
  } else {
    objective.prepare(group, samples.x, samples.point_cache);
    group.sync();
    SZMOD_NO_UNROLL
    for (int sample = 0; sample < samples.count; ++sample) {
      const EvaluationContext<T> context = samples.get_context(sample);
      Batch<T> batch = samples.get_batch(sample);
      objective.observe(group, context, batch);
    }
    group.sync();
    const EvaluationContext<T> context = samples.get_context(samples.count - 1);
    return objective.values(group, context);
  }
}

// The n threads that share one probe. Item i of a loop over probes is lane i % n of probe i / n.
template <class Objective, class Group>
SZMOD_KERNEL auto get_probe_lanes(const Group& group, int64_t probe_count) {
  if constexpr (requires { requires Objective::kMaxProbeLanes > 1; }) {
    return group.split(probe_count, Objective::kMaxProbeLanes);
  } else {
    return SerialGroup{};
  }
}

// For an objective without batched deltas. `has_one_sample` is a bool or a bool_constant.
template <class Objective, class Lanes, class T, class Flag>
SZMOD_KERNEL DeltasOf<Objective> compute_deltas(const Objective& objective, const Lanes& lanes,
                                                const Samples<T>& samples, Flag has_one_sample,
                                                int64_t j, T perturbed) {
  if constexpr (HasJointDeltas<Objective>) {
    return objective.compute_deltas(lanes, samples, j, perturbed);
  } else {
    DeltasOf<Objective> deltas;
    SZMOD_UNROLL
    for (int sample = 0; sample < kMaxSamples; ++sample) {
      const EvaluationContext<T> context = samples.get_context(sample);
      deltas[sample] =
          sample > 0 && has_one_sample ? deltas[0] : objective.change(context, j, perturbed);
    }
    return deltas;
  }
}

}  // namespace szmod
