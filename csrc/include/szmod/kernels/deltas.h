// Evaluates an objective outside the fused loop: its values, and all its deltas at one point.
#pragma once

#include "szmod/objective_calls.h"

namespace szmod {

// One group takes one point.
template <class Objective>
struct EvaluateDeltas {
  using T = ScalarOf<Objective>;
  using Shared = EmptyShared;
  static constexpr int M = Objective::kObjectives;
  static constexpr bool kNeedsThreadBlock = !AcceptsAnyGroup<Objective>;

  static_assert(!HasValueTerms<Objective>, "only the fused loop adds the terms");

  Objective objective;
  const T* points;
  int64_t size;
  Batch<T> batch;
  T* values;
  int64_t side_count;  // zero unless there is one point
  const T* perturbed;  // sides x d
  T* deltas;           // sides x M x d

  Workload get_workload() const {
    Workload workload = estimate_sweep_workload(objective, size, 1);
    workload.workspace_bytes = get_cache_size(objective, 1) * int64_t(sizeof(T));
    return workload;
  }

  template <class Group>
  SZMOD_KERNEL void operator()(const Group& group, Shared&, void* workspace, int64_t point) const {
    const Samples<T> samples =
        make_samples(objective, group, points + point * size, static_cast<T*>(workspace), batch, 1);
    const Vec<T, M> base_values = evaluate_base_point(objective, group, samples);
    SZMOD_UNROLL
    for (int k = 0; k < M; ++k) {
      if (group.is_thread_zero()) values[point * M + k] = base_values[k];
    }
    SZMOD_NO_UNROLL
    for (int64_t side = 0; side < side_count; ++side) {
      write_deltas(group, samples, perturbed + side * size, deltas + side * M * size);
    }
  }

  template <class Group>
  SZMOD_KERNEL void write_deltas(const Group& group, const Samples<T>& samples,
                                 const T* side_values, T* out) const {
    if constexpr (HasBatchedDeltas<Objective>) {
      objective.compute_all_deltas(group, samples.get_context(0), 1, side_values, out);
    } else {
      const auto lanes = get_probe_lanes<Objective>(group, size);
      group.each(size << lanes.get_log2_size(), [&](int64_t item) {
        const int64_t j = item >> lanes.get_log2_size();
        if (side_values[j] == samples.x[j]) return;
        const auto column =
            compute_deltas(objective, lanes, samples, std::true_type{}, j, side_values[j])[0];
        SZMOD_UNROLL
        for (int k = 0; k < M; ++k) {
          if (lanes.is_thread_zero()) out[k * size + j] = column[k];
        }
      });
    }
  }
};

}  // namespace szmod
