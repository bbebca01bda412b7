// Kernels over many small independent problems.
#pragma once

#include "szmod/kernels/gram.h"
#include "szmod/min_norm.h"
#include "szmod/random.h"
#include "szmod/simplex.h"

namespace szmod {

// One group projects one row.
template <class T>
struct ProjectRow {
  using Shared = EmptyShared;
  const T* in;
  int64_t size;
  T* out;

  Workload get_workload() const { return {ceil_div(size, 4), size / 4 + 1, 32}; }

  template <class Group>
  SZMOD_KERNEL void operator()(const Group& group, Shared&, void*, int64_t row) const {
    if (!kOnGpu && size < 16)
      return project_simplex(SerialGroup{}, in + row * size, size, out + row * size);
    project_simplex(group, in + row * size, size, out + row * size);
  }
};

struct SampleRows {
  RngKey first_key;
  int64_t rows_per_step, population_size;
  int64_t* row_indices;

  SZMOD_KERNEL void operator()(int64_t item) const {
    const int64_t counters_per_step = ceil_div(rows_per_step, 4), step = item / counters_per_step;
    const int64_t counter = item % counters_per_step;
    const Words sampled = sample_four_rows({first_key.seed, first_key.step + step}, counter,
                                           uint32_t(population_size));
    for (int i = 0; i < 4 && 4 * counter + i < rows_per_step; ++i) {
      row_indices[step * rows_per_step + 4 * counter + i] = sampled[i];
    }
  }
};

struct Shuffle {
  RngKey rng_key;
  int64_t first_position, size;
  int64_t* out;

  SZMOD_KERNEL void operator()(int64_t i) const {
    out[i] = permute_index(rng_key, first_position + i, size);
  }
};

// For each min-norm problem and each shard of its columns: a Gram matrix, then its scale.
struct GramShards {
  double* data;
  int objective_count;
  int64_t count;

  SZMOD_INLINE int64_t get_entry_count() const {
    return int64_t(objective_count) * objective_count;
  }
  SZMOD_INLINE int64_t get_shard_size() const { return get_entry_count() + 1; }
  SZMOD_INLINE double* get_gram(int64_t problem, int64_t shard) const {
    return data + (problem * count + shard) * get_shard_size();
  }
  SZMOD_INLINE double& get_scale(int64_t problem, int64_t shard) const {
    return get_gram(problem, shard)[get_entry_count()];
  }
};

// One group sums the lower half of the Gram matrix over one shard of one problem's columns.
template <class T>
struct SumGram {
  using Shared = EmptyShared;
  const T* jacobians;
  int64_t column_count;
  GramShards shards;

  Workload get_workload() const {
    const int64_t width = column_count / shards.count;
    return {max(width, count_gram_blocks(shards.objective_count) * min<int64_t>(width, 32)),
            shards.get_entry_count() * (16 + width) / 8, 8};
  }

  template <class Group>
  SZMOD_KERNEL void operator()(const Group& group, Shared&, void*, int64_t index) const {
    const int64_t problem = index / shards.count, shard = index % shards.count;
    const int64_t begin = column_count * shard / shards.count,
                  size = column_count * (shard + 1) / shards.count - begin;
    const int m = shards.objective_count;
    const int64_t stride = column_count;
    const T* first_row = jacobians + problem * m * column_count + begin;
    double* gram = shards.get_gram(problem, shard);
    const double max_entry = find_max_entry(group, first_row, size);
    // A power of two near the largest entry keeps the squares in range and rounds nothing.
    const double scale =
        max(bit_cast<double>(bit_cast<uint64_t>(max_entry) & 0x7ffULL << 52), DBL_MIN);
    const double inverse_scale = 1 / scale;
    const int64_t entry_count = shards.get_entry_count();
    group.each(entry_count + 1, [=](int64_t i) { gram[i] = i < entry_count ? 0 : scale; });
    group.sync();
    add_gram(group, m, size, gram,
             [=](int row, int64_t i) { return inverse_scale * first_row[row * stride + i]; });
  }

  template <class Group>
  SZMOD_KERNEL double find_max_entry(const Group& group, const T* first_row, int64_t size) const {
    const int64_t stride = column_count, row_count = shards.objective_count;
    // On a GPU one pass takes all the rows, as each pass ends in a barrier.
    T result = 0;
    for (int64_t first = 0; first < (kOnGpu ? 1 : row_count); ++first) {
      const T* rows = first_row + first * stride;
      result = max(result, group.template reduce_max_nonnegative<T>(size, [=](int64_t i) {
        T column_max = abs_or_infinity(rows[i]);
        for (int64_t row = 1; kOnGpu && row < row_count; ++row)
          column_max = max(column_max, abs_or_infinity(rows[row * stride + i]));
        return column_max;
      }));
    }
    return result;
  }
};

// One group adds one problem's shards and solves it. One that is not finite gets weights of NaN.
template <class T>
struct SolveMinNorm {
  using Shared = EmptyShared;
  GramShards shards;
  T* weights;

  Workload get_workload() const {
    const int64_t m = shards.objective_count;
    return {max(m, shards.count), m, 16 * m * m,
            (m + get_min_norm_work_size(shards.objective_count)) * int64_t(sizeof(double))};
  }

  template <class Group>
  SZMOD_KERNEL void operator()(const Group& group, Shared&, void* workspace,
                               int64_t problem) const {
    const int m = shards.objective_count;
    double *gram = shards.get_gram(problem, 0), *solution = static_cast<double*>(workspace);
    const double max_scale = group.template reduce_max_nonnegative<double>(
        shards.count, [&](int64_t shard) { return shards.get_scale(problem, shard); });
    if (shards.count > 1) {
      const double inverse_max_scale = 1 / max_scale;
      group.template write_row_sums<double>(
          shards.get_entry_count(), shards.count, gram, [&](int64_t i, int64_t shard) {
            const double ratio = shards.get_scale(problem, shard) * inverse_max_scale;
            return ratio * ratio * shards.get_gram(problem, shard)[i];
          });
      group.sync();
    }
    if (is_finite(max_scale)) MinNorm<Group>(group, gram, m, solution + m).solve(solution);
    group.each(m, [&](int64_t k) {
      weights[problem * m + k] = T(is_finite(max_scale) ? solution[k] : NAN);
    });
  }
};

}  // namespace szmod
