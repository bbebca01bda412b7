// Many steps of one run on one group, for an objective that is compiled into the kernel.
//
// A step has three phases, each of which ends in a barrier: the base point; the derivatives and
// their product; the weight rule and the update.
#pragma once

#include "szmod/descent.h"
#include "szmod/kernels/differentiator.h"
#include "szmod/random.h"
#include "szmod/rules.h"

namespace szmod {

// The arrays of all runs, each with a leading axis of runs unless all share it.
template <class T>
struct Runs {
  int64_t count, size;
  T* x;
  ArrayBox<T> box;  // shared
  const Settings* settings;
  T* moments;  // null without Adam
  double* rule_state;
  const int64_t* seeds;
  // If a derivative or an update was not finite this is less than requested, and the
  // run's x, moments and rule state are undefined.
  int64_t* completed_steps;
};

struct Schedule {
  int64_t first_step, step_count;
  const double* learning_rates;  // of x and of the rule, for each step
  bool is_constant;              // `learning_rates` has one row only
  double* history;               // records x runs x (values, weights)
  int64_t record_every;
};

template <class Objective>
struct FusedLoop {
  using T = ScalarOf<Objective>;
  static constexpr int M = Objective::kObjectives, kRuleSize = RuleState::get_size(M);
  static constexpr bool kNeedsThreadBlock = !AcceptsAnyGroup<Objective>;
  using Column = Vec<T, M>;
  // J1 J2^T, the rows' squared norms, and the objective's value terms if it has them.
  static constexpr int kSumCount = M * (M + 1 + HasValueTerms<Objective>);
  using Sums = Vec<double, kSumCount>;

  // Each block of a group has a copy, so that the rule needs no barrier between blocks.
  struct Shared {
    double rule_state[kRuleSize], gram[M * M], min_norm_work[get_min_norm_work_size(M)];
  };

  Objective objective;
  Runs<T> runs;
  Schedule schedule;
  Rule rule;
  Batch<T> all_rows;  // all the data
  int64_t batch_size;
  bool is_central;

  Workload get_workload() const {
    constexpr int64_t kPhasesPerStep = 4, kRuleCost = 512;
    const Workload sweep = estimate_sweep_workload(objective, runs.size, get_sample_count());
    const int64_t cost = kRuleCost + sweep.phase_cost + get_sampled_row_count() * all_rows.width;
    return {sweep.width, cost / kPhasesPerStep, kPhasesPerStep * schedule.step_count,
            get_scalar_count() * int64_t(sizeof(T)) +
                get_sampled_row_count() * int64_t(sizeof(uint32_t))};
  }

  template <class Group>
  SZMOD_KERNEL void operator()(const Group& group, Shared& shared, void* workspace,
                               int64_t run) const {
    const auto local_group = group.get_local_group();
    const int64_t size = runs.size, record_every = schedule.record_every;
    T *x = runs.x + run * size, *jacobian = static_cast<T*>(workspace);
    T *caches = jacobian + M * size,
      *table = caches + get_cache_size(objective, get_sample_count());
    uint32_t* row_indices = reinterpret_cast<uint32_t*>(jacobian + get_scalar_count());
    Batch<T> batch = all_rows;
    if (get_sampled_row_count()) batch.row_indices = row_indices, batch.size = batch_size;
    const Samples<T> samples = make_samples(objective, group, x, caches, batch, get_sample_count());

    double* stored_state = runs.rule_state + run * kRuleSize;
    local_group.each(kRuleSize, [&](int64_t i) { shared.rule_state[i] = stored_state[i]; });
    const RuleState state(shared.rule_state, M);
    sample_rows(group, run, 0, row_indices);
    T max_abs_x = group.template reduce_max_nonnegative<T>(
        size, [=](int64_t j) { return abs_or_infinity(x[j]); });

    int64_t iteration = 0,
            next_record = (record_every - schedule.first_step % record_every) % record_every;
    for (double* record = schedule.history + run * 2 * M; iteration < schedule.step_count;
         ++iteration) {
      const Column values = evaluate_base_point(objective, group, samples);
      const Differentiator<Objective> differentiator{
          objective, samples, StepSizeRule<T>(get_settings(run, iteration, max_abs_x)),
          runs.box,  size,    table};
      const Sums sums =
          sum_products(group, differentiator, round_column(state.get_weights()), jacobian);
      const bool is_recorded = iteration == next_record && group.is_thread_zero();
      bool is_valid = true;
      SZMOD_UNROLL
      for (int k = 0; k < M; ++k) {
        T value = values[k];
        if constexpr (HasValueTerms<Objective>) value += T(sums[M * M + M + k]);
        is_valid &= is_finite(value) & is_finite(sums[M * M + k]);
        // The record of a step that fails is never read.
        if (is_recorded) record[k] = value;
      }
      if (!is_valid) break;

      if (local_group.is_thread_zero()) apply_rule(shared, sums, get_learning_rates(iteration)[1]);
      sample_rows(group, run, iteration + 1, row_indices);
      local_group.sync();
      max_abs_x = update_variables(group, run, get_settings(run, iteration, max_abs_x),
                                   round_column(state.get_coefficients()), jacobian);
      if (!is_finite(max_abs_x)) break;
      if (iteration != next_record) continue;
      for (int k = 0; k < M && is_recorded; ++k) record[M + k] = state.get_weights()[k];
      record += runs.count * 2 * M;
      next_record += record_every;
    }
    if (!group.is_thread_zero()) return;
    for (int i = 0; i < kRuleSize; ++i) stored_state[i] = shared.rule_state[i];
    runs.completed_steps[run] = iteration;
  }

  SZMOD_INLINE int get_sample_count() const { return rule.has_one_sweep ? 1 : kMaxSamples; }

  // The workspace holds the last sample's Jacobian, the caches and the table, then the row indices.
  SZMOD_INLINE int64_t get_scalar_count() const {
    return M * runs.size + get_cache_size(objective, get_sample_count()) +
           Differentiator<Objective>::get_table_size(runs.size, get_sample_count(), is_central);
  }

  SZMOD_INLINE int64_t get_sampled_row_count() const {
    // Each Philox call gives four, and a full vector of calls is faster than a scalar remainder.
    const int64_t mask = !kOnGpu && batch_size > 4 ? 63 : 3;
    return batch_size < all_rows.size ? (kMaxSamples * batch_size + mask) & ~mask : 0;
  }

  SZMOD_INLINE const double* get_learning_rates(int64_t iteration) const {
    return schedule.learning_rates + (schedule.is_constant ? 0 : 2 * iteration);
  }

  SZMOD_INLINE Settings get_settings(int64_t run, int64_t iteration, T max_abs_x) const {
    Settings settings = runs.settings[run];
    settings.learning_rate = get_learning_rates(iteration)[0];
    settings.update_count = double(schedule.first_step + iteration + 1);
    if (settings.step_size < 0.1 * settings.relative_step_size) {
      // A small typical size grows with max |x|, as in get_typical_size (step_sizes.py).
      settings.step_size =
          max(settings.step_size, settings.relative_step_size * min(1.0, 10.0 * max_abs_x));
    }
    return settings;
  }

  template <class Group>
  SZMOD_KERNEL void sample_rows(const Group& group, int64_t run, int64_t iteration,
                                uint32_t* row_indices) const {
    const RngKey rng_key{uint64_t(runs.seeds[run]), schedule.first_step + iteration};
    const uint32_t population_size = uint32_t(all_rows.size);
    group.each(get_sampled_row_count() / 4, [=](int64_t counter) {
      const Words sampled = sample_four_rows(rng_key, counter, population_size);
      SZMOD_UNROLL
      for (int i = 0; i < 4; ++i) row_indices[4 * counter + i] = sampled[i];
    });
  }

  SZMOD_INLINE static Column round_column(const double* values) {
    Column result;
    for (int k = 0; k < M; ++k) result[k] = T(values[k]);
    return result;
  }

  SZMOD_INLINE static T dot(const Column& a, const Column& b) {
    T total = a[0] * b[0];
    SZMOD_UNROLL
    for (int k = 1; k < M; ++k) total += a[k] * b[k];
    return total;
  }

  // Streams the first two samples' Jacobians into the sums, and stores the last one's.
  template <class Group>
  SZMOD_KERNEL Sums sum_products(const Group& group,
                                 const Differentiator<Objective>& differentiator, Column weights,
                                 T* jacobian) const {
    const int64_t size = runs.size;
    const int64_t cost =
        get_sample_count() * (HasBatchedDeltas<Objective> ? M : objective.probe_cost());
    const T blocked_scale = rule.kind == RuleKind::kMoDo ? T(1) : T(0);
    // The min-norm rule needs the Gram matrix of the mean of both sweeps.
    const T mean_fraction = rule.kind == RuleKind::kMinNorm ? T(0.5) : T(0);
    const auto lanes = get_probe_lanes<Objective>(group, size);
    return dispatch_flag(is_central, [&](auto central) {
      differentiator.fill_table(group, central);
      return dispatch_flag(rule.has_one_sweep, [&](auto has_one_sample) {
        return group.template sum<T, kSumCount>(
            size << lanes.get_log2_size(), cost, [=](int64_t item) {
              const int64_t j = item >> lanes.get_log2_size();
              const auto columns = differentiator.differentiate(lanes, central, has_one_sample, j);
              Vec<T, kSumCount> terms{};
              if (!lanes.is_thread_zero()) return terms;
              const T gradient = dot(weights, columns[0]) + dot(weights, columns[1]);
              const T scale =
                  is_blocked(differentiator.samples.x[j], gradient, differentiator.box[j])
                      ? blocked_scale
                      : T(1);
              if constexpr (HasValueTerms<Objective>) {
                const Samples<T>& samples = differentiator.samples;
                const Column value_terms = differentiator.objective.get_value_terms(
                    samples.get_context(has_one_sample ? 0 : kMaxSamples - 1), j);
                SZMOD_UNROLL
                for (int k = 0; k < M; ++k) terms[M * M + M + k] = value_terms[k];
              }
              Column left, right;
              SZMOD_UNROLL
              for (int k = 0; k < M; ++k) {
                const T a = columns[0][k], b = columns[1][k], shift = mean_fraction * (b - a);
                left[k] = scale * (a + shift);
                right[k] = b - shift;
                terms[M * M + k] = T(0.5) * scale * (a * a + b * b);
                jacobian[k * size + j] = columns[2][k];
              }
              SZMOD_UNROLL
              for (int i = 0; i < M * M; ++i) terms[i] = left[i / M] * right[i % M];
              return terms;
            });
      });
    });
  }

  SZMOD_KERNEL void apply_rule(Shared& shared, const Sums& sums, double learning_rate) const {
    const Rule current_rule{rule.kind, learning_rate, rule.rho, rule.has_one_sweep};
    if (rule.kind == RuleKind::kMinNorm) {
      SZMOD_UNROLL
      for (int i = 0; i < M * M; ++i) shared.gram[i] = sums[i];
      return solve_min_norm(shared);
    }
    // The compiler keeps these copies in registers.
    double copy[kRuleSize], weight_gradient[M] = {};
    SZMOD_UNROLL
    for (int i = 0; i < kRuleSize; ++i) copy[i] = shared.rule_state[i];
    const RuleState state(copy, M);
    state.update_coefficients(current_rule, &sums[M * M]);
    SZMOD_UNROLL
    for (int i = 0; i < M * M; ++i)
      weight_gradient[i / M] += sums[i] * state.get_coefficients()[i % M];
    state.update_weights(current_rule, weight_gradient);
    SZMOD_UNROLL
    for (int i = 0; i < kRuleSize; ++i) shared.rule_state[i] = copy[i];
  }

  SZMOD_OUTLINED static void solve_min_norm(Shared& shared) {
    RuleState(shared.rule_state, M)
        .solve_min_norm(SerialGroup{}, {RuleKind::kMinNorm, 0, 0, false}, shared.gram,
                        shared.min_norm_work);
  }

  // Returns the new max |x|, or infinity if an update overflowed or a step size underflowed.
  template <class Group>
  SZMOD_KERNEL T update_variables(const Group& group, int64_t run, const Settings& settings,
                                  Column coefficients, const T* jacobian) const {
    const int64_t size = runs.size;
    const T learning_rate = T(settings.learning_rate);
    const StepSizeRule<T> step_size_rule(settings);
    const ArrayBox<T> box = runs.box;
    T* x = runs.x + run * size;
    T* moments = runs.moments ? runs.moments + 2 * run * size : nullptr;
    const Adam<T> adam = moments ? Adam<T>(settings) : Adam<T>{};
    return dispatch_flag(moments != nullptr, [&](auto has_moments) {
      return group.template reduce_max_nonnegative<T>(size, 2 * M, [=](int64_t j) {
        Column column;
        SZMOD_UNROLL
        for (int k = 0; k < M; ++k) column[k] = jacobian[k * size + j];
        const T value = x[j], gradient = dot(coefficients, column);
        const Interval<T> interval = box[j];
        const T update = has_moments ? adam.compute_update(gradient, moments[j], moments[size + j])
                                     : learning_rate * gradient;
        const T updated = x[j] = apply_update(value, update, interval);
        const T result =
            is_finite(learning_rate * gradient) ? abs_or_infinity(updated) : T(INFINITY);
        return step_size_rule.has_underflow(value, interval) ? T(INFINITY) : result;
      });
    });
  }
};

}  // namespace szmod
