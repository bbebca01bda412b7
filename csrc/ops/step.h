// Ops that turn Jacobians into new weights and a new x.
#pragma once

#include "ops/probes.h"
#include "szmod/kernels/update.h"
#include "szmod/kernels/weight_update.h"

namespace szmod::ops {

template <class T>
Rows<T> check_jacobian(const OpCall& call, const char* name, const Array& jacobian,
                       int64_t row_count, int64_t column_count) {
  const T* data = call.get_data<T>(name, jacobian, {row_count, column_count});
  return {data, check_objective_count(name, jacobian, 0), jacobian.shape[1]};
}

inline RuleState check_rule_state(const OpCall& call, const Array& rule_state,
                                  int objective_count) {
  return {call.get_data<double>("rule_state", rule_state, {RuleState::get_size(objective_count)}),
          objective_count};
}

inline void mark_free(SZMOD_VARIABLES, const Array& first_jacobian, const Array& second_jacobian,
                      const Array& rule_state, const Array& mask) {
  const VariablesCall call(x, low, high, settings);
  dispatch_real("first_jacobian", first_jacobian, [&](auto type_tag) {
    using T = decltype(type_tag);
    const Rows<T> rows =
        check_jacobian<T>(call, "first_jacobian", first_jacobian, kAny, call.get_size());
    call.launch_tiles(2 * rows.count,
                      MarkFree<T>{rows,
                                  check_jacobian<T>(call, "second_jacobian", second_jacobian,
                                                    rows.count, call.get_size()),
                                  check_rule_state(call, rule_state, rows.count).get_weights(),
                                  call.get_data<T>("mask", mask, {call.get_size()})});
  });
}

inline void weigh(const Array& first_jacobian, const OptionalArray& second_jacobian,
                  const OptionalArray& mask, const Array& rule_state, const Array& proposed_state,
                  int64_t rule_kind, double learning_rate, double rho, double scale) {
  const OpCall call("first_jacobian", first_jacobian);
  const Rule rule{check_rule_kind(rule_kind), learning_rate, rho, !second_jacobian};
  dispatch_real("first_jacobian", first_jacobian, [&](auto type_tag) {
    using T = decltype(type_tag);
    const Rows<T> rows = check_jacobian<T>(call, "first_jacobian", first_jacobian, kAny, kAny);
    const int m = rows.count;
    const int64_t column_count = check_range("first_jacobian.shape[1]", rows.stride, 1);
    const double* state_data =
        call.get_data<double>("rule_state", rule_state, {RuleState::get_size(m)});
    double* proposed_data =
        call.get_data<double>("proposed_state", proposed_state, {RuleState::get_size(m)});

    const bool needs_gram = rule.kind == RuleKind::kMinNorm;
    const int64_t max_sum_count = count_sums(needs_gram ? SumKind::kGram : SumKind::kSquares, m);
    const int64_t columns_per_block =
        kTileSize * ceil_div(ceil_div(column_count, kTileSize), get_max_sum_blocks(max_sum_count));
    const int64_t block_count = ceil_div(column_count, columns_per_block);
    const auto scratch = call.allocate_scratch<double>(
        block_count * max_sum_count + (needs_gram ? get_min_norm_work_size(m) : 0));
    const SumArguments<T> arguments{
        rows,
        second_jacobian
            ? check_jacobian<T>(call, "second_jacobian", *second_jacobian, m, column_count)
            : rows,
        call.get_data<T>("mask", mask, {column_count}),
        RuleState(proposed_data, m).get_coefficients(),
        columns_per_block,
        scratch.get()};

    const auto run_stage = [&]<SumKind Kind>(SumTiles<T, Kind> kernel, bool needs_sums) {
      if (needs_sums)
        call.launch(block_count, 2 * count_sums(Kind, m) * column_count / block_count, kernel,
                    kTileWidth);
      call.launch(1, 1,
                  ApplyRule{Kind, rule, m, state_data, proposed_data, scratch.get(),
                            needs_sums ? block_count : 0, scale,
                            scratch.get() + block_count * max_sum_count});
    };
    run_stage(SumTiles<T, SumKind::kSquares>{arguments}, rule.kind == RuleKind::kBalanced);
    if (needs_gram) {
      run_stage(SumTiles<T, SumKind::kGram>{arguments}, true);
    } else {
      run_stage(SumTiles<T, SumKind::kWeightGradient>{arguments}, rule.kind != RuleKind::kStatic);
    }
  });
}

inline void combine(const Array& jacobian, const Array& rule_state, double scale,
                    const Array& combined) {
  const OpCall call("jacobian", jacobian);
  dispatch_real("jacobian", jacobian, [&](auto type_tag) {
    using T = decltype(type_tag);
    const Rows<T> rows = check_jacobian<T>(call, "jacobian", jacobian, kAny, kAny);
    call.launch(ceil_div(rows.stride, kTileSize), rows.count * kTileSize,
                Combine<T>{rows, check_rule_state(call, rule_state, rows.count).get_coefficients(),
                           T(scale), call.get_data<T>("combined", combined, {rows.stride})},
                kTileWidth);
  });
}

inline void update(SZMOD_VARIABLES, const Arrays& moments, const Array& jacobian,
                   const Array& rule_state, int64_t seed, int64_t step) {
  VariablesCall call(x, low, high, settings);
  call.set_moments(moments);
  dispatch_real("jacobian", jacobian, [&](auto type_tag) {
    using T = decltype(type_tag);
    const Rows<T> rows = check_jacobian<T>(call, "jacobian", jacobian, kAny, call.get_size());
    const StoredGradient<T> source{
        rows, check_rule_state(call, rule_state, rows.count).get_coefficients()};
    call.launch_tiles(1 + rows.count, Update<StoredGradient<T>>{source, {uint64_t(seed), step}});
  });
}

template <class T>
RandomGradient<T> make_random_gradient(const OpCall& call, const Array& coefficients,
                                       RngKey rng_key, int64_t first_direction) {
  const T* data = call.get_data<T>("coefficients", coefficients, {kAny});
  return {rng_key, first_direction, coefficients.numel, data};
}

inline void update_random(SZMOD_VARIABLES, const Arrays& moments, const Array& coefficients,
                          int64_t seed, int64_t step, int64_t first_direction) {
  VariablesCall call(x, low, high, settings);
  call.set_moments(moments);
  dispatch_real("coefficients", coefficients, [&](auto type_tag) {
    using T = decltype(type_tag);
    const RngKey rng_key{uint64_t(seed), step};
    call.launch_tiles(
        3 + coefficients.numel,
        Update<RandomGradient<T>>{
            make_random_gradient<T>(call, coefficients, rng_key, first_direction), rng_key});
  });
}

inline void estimate_random(SZMOD_VARIABLES, const Array& coefficients, int64_t seed, int64_t step,
                            int64_t first_direction, const Array& estimate) {
  const VariablesCall call(x, low, high, settings);
  dispatch_real("coefficients", coefficients, [&](auto type_tag) {
    using T = decltype(type_tag);
    call.launch_tiles(
        3 + coefficients.numel,
        WriteGradient<RandomGradient<T>>{
            make_random_gradient<T>(call, coefficients, {uint64_t(seed), step}, first_direction),
            call.get_data<T>("estimate", estimate, {call.get_size()})});
  });
}

}  // namespace szmod::ops
