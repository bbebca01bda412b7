// The interface between an objective and the fused loop.
//
// An Objective is trivially copyable, and has:
//   using Scalar = T;  static constexpr int kObjectives = M;
//   int64_t point_cache_size(), sample_cache_size()  counted in Scalars
//   int64_t probe_cost()                             approximate operations in one `change`
//   void prepare(group, x, point_cache)              caches what depends only on x
//   void observe(group, context, batch)              caches what depends on x and a sample
//   Vec<T, M> values(group, context)                 F(x, z)
//   Vec<T, M> change(context, j, perturbed)          F(x with x[j] = perturbed, z) - F(x, z)
// All threads of the group (szmod/group.h) run `prepare`, `observe` and `values`. One thread runs
// `change`, for many j at once, so it should be branch-free. If the three take a `szmod::Team`, and
// are not templates, a GPU gives each run one block.
//
// An objective can share work among the samples. Instead of those three, it then has
//   Vec<T, M> evaluate_base_point(group, samples)    fills the caches; F(x, the last sample)
// and instead of `change` one of
//   Deltas<T, M> compute_deltas(lanes, samples, j, perturbed)
//       for a GPU; `lanes` is a group of at most kMaxProbeLanes threads
//   void compute_all_deltas(group, first_context, sample_count, perturbed, deltas)
//       for the CPU, with kHasBatchedDeltas; `perturbed` is (d), and `deltas` (samples, M, d)
//
// If F is a sum over the coordinates, `Vec<T, M> get_value_terms(context, j)` saves the fused loop
// a barrier. F is then their sum plus what `evaluate_base_point` returns.
//
// `Workload get_base_workload()` describes a base point that takes more work than its probes.
#pragma once

#include "szmod/group.h"

namespace szmod {

constexpr int kMaxSamples = 3;

// A row for each sample. With fewer samples, the remaining rows repeat the last one.
template <class T, int M>
using Deltas = Vec<Vec<T, M>, kMaxSamples>;

// Sets the rows from `sample` on. Indexing with it would move them from registers to a GPU's stack.
template <class T, int M>
SZMOD_INLINE void set_deltas(Deltas<T, M>& deltas, int sample, Vec<T, M> row) {
  SZMOD_UNROLL
  for (int i = 0; i < kMaxSamples; ++i) {
    if (i >= sample) deltas[i] = row;
  }
}

// The unperturbed point and its caches.
template <class T>
struct EvaluationContext {
  const T* x;
  const T* point_cache;
  T* sample_cache;
};

// Its name in the CppObjective contract (docs/compile.md).
template <class T>
using Site = EvaluationContext<T>;

// Rows of the data. It is empty in a run without data.
template <class T>
struct Batch {
  const T* data;
  int64_t width;
  const uint32_t* row_indices;  // null for all rows, in order
  int64_t size;

  SZMOD_INLINE const T* row(int64_t i) const {
    return data + (row_indices ? row_indices[i] : i) * width;
  }

  template <class Group>
  SZMOD_KERNEL void write_mean(const Group& group, T* out) const {
    constexpr int kRowsPerPass = 8;
    const T scale = T(1) / T(max(size, int64_t(1)));
    group.each(width, [=](int64_t j) { out[j] = 0; });
    int64_t i = 0;
    for (; i + kRowsPerPass <= size; i += kRowsPerPass)
      add_rows<kRowsPerPass>(group, i, scale, out);
    for (; i < size; ++i) add_rows<1>(group, i, scale, out);
    group.sync();
  }

  template <int Count, class Group>
  SZMOD_KERNEL void add_rows(const Group& group, int64_t first, T scale, T* out) const {
    Vec<const T*, Count> rows;
    for (int k = 0; k < Count; ++k) rows[k] = row(first + k);
    group.each(width, [=](int64_t j) {
      T total = rows[0][j];
      SZMOD_UNROLL
      for (int k = 1; k < Count; ++k) total += rows[k][j];
      out[j] += scale * total;
    });
  }
};

// A point and its samples, whose caches and row indices are consecutive in memory.
template <class T>
struct Samples {
  const T* x;
  T *point_cache, *sample_caches;
  int64_t sample_cache_size;
  Batch<T> first_batch;
  int count;

  SZMOD_INLINE EvaluationContext<T> get_context(int sample) const {
    return {x, point_cache, sample_caches + sample * sample_cache_size};
  }

  SZMOD_INLINE Batch<T> get_batch(int sample) const {
    Batch<T> batch = first_batch;
    if (batch.row_indices) batch.row_indices += sample * batch.size;
    return batch;
  }

  // Writes each batch's mean row to the start of its cache. The group must sync before reading it.
  template <class Group>
  SZMOD_KERNEL void write_means(const Group& group) const {
    if constexpr (kOnGpu) {
      const T scale = T(1) / T(max(first_batch.size, int64_t(1)));
      group.template sum_rows<T, kMaxSamples, 4>(
          {first_batch.width, first_batch.size, false},
          [&](int64_t j, int64_t i) {
            Vec<T, kMaxSamples> entries;
            SZMOD_UNROLL
            for (int sample = 0; sample < kMaxSamples; ++sample) {
              entries[sample] = get_batch(min(sample, count - 1)).row(i)[j];
            }
            return entries;
          },
          [&](int64_t j, Vec<T, kMaxSamples> totals) {
            SZMOD_UNROLL
            for (int sample = 0; sample < kMaxSamples; ++sample) {
              if (sample < count) get_context(sample).sample_cache[j] = scale * totals[sample];
            }
          });
    } else {
      for (int sample = 0; sample < count; ++sample) {
        get_batch(sample).write_mean(group, get_context(sample).sample_cache);
      }
    }
  }
};

}  // namespace szmod
