// Ops over many small independent problems.
#pragma once

#include "ops/probes.h"
#include "szmod/kernels/batched.h"

namespace szmod::ops {

inline void project_simplex(const Array& rows, const Array& projected) {
  const OpCall call("rows", rows);
  dispatch_real("rows", rows, [&](auto type_tag) {
    using T = decltype(type_tag);
    const T* in = call.get_data<T>("rows", rows, {kAny, kAny});
    const int64_t count = rows.shape[0], size = check_range("rows.shape[1]", rows.shape[1], 1);
    const ProjectRow<T> kernel{in, size, call.get_data<T>("projected", projected, {count, size})};
    if (count) call.launch_groups(count, kernel);
  });
}

inline void min_norm(const Array& jacobians, const Array& weights) {
  const OpCall call("jacobians", jacobians);
  dispatch_real("jacobians", jacobians, [&](auto type_tag) {
    using T = decltype(type_tag);
    const T* in = call.get_data<T>("jacobians", jacobians, {kAny, kAny, kAny});
    const int64_t count = jacobians.shape[0], column_count = jacobians.shape[2];
    const int m = check_objective_count("jacobians", jacobians, 1);
    T* out = call.get_data<T>("weights", weights, {count, m});
    GramShards shards{nullptr, m, 0};
    shards.count =
        clamp<int64_t>(column_count / kTileSize, 1, get_max_sum_blocks(shards.get_entry_count()));
    // Taking the problems in chunks bounds the scratch memory.
    const int64_t problem_size = shards.count * shards.get_shard_size();
    const int64_t chunk_size = min(count, ceil_div(kMaxScratchSize, problem_size));
    const auto scratch = call.allocate_scratch<double>(chunk_size * problem_size);
    shards.data = scratch.get();
    for (int64_t first = 0; first < count; first += chunk_size) {
      const int64_t problem_count = min(chunk_size, count - first);
      call.launch_groups(problem_count * shards.count,
                         SumGram<T>{in + first * m * column_count, column_count, shards});
      call.launch_groups(problem_count, SolveMinNorm<T>{shards, out + first * m});
    }
  });
}

inline void draw_rows(const Array& row_indices, int64_t population_size, int64_t seed,
                      int64_t first_step) {
  const OpCall call("row_indices", row_indices);
  int64_t* out = call.get_data<int64_t>("row_indices", row_indices, {kAny, kAny});
  launch_items(call, row_indices.shape[0] * ceil_div(row_indices.shape[1], 4), 64,
               SampleRows{{uint64_t(seed), check_range("first_step", first_step, 0, kMaxSteps)},
                          row_indices.shape[1],
                          check_range("population_size", population_size, 1, kMaxDataRows),
                          out});
}

inline void shuffle(const Array& indices, int64_t size, int64_t first_position, int64_t seed,
                    int64_t epoch) {
  const OpCall call("indices", indices);
  int64_t* out = call.get_data<int64_t>("indices", indices, {kAny});
  check_range("size", size, indices.numel, int64_t(1) << 60);
  launch_items(call, indices.numel, 512,
               Shuffle{{uint64_t(seed), epoch},
                       check_range("first_position", first_position, 0, size - indices.numel),
                       size,
                       out});
}

}  // namespace szmod::ops
