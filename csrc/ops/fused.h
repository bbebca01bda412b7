// A call of the fused loop, for any objective.
#pragma once

// No other op may be included here: nvcc would compile its kernels into every generated library.
#include "ops/call.h"
#include "ops/table.h"
#include "szmod/kernels/fused_loop.h"

namespace szmod::ops {

// The arguments of SZMOD_RUN_SCHEMA, in order.
struct RunArguments {
  const Array& x;
  const Arrays& constants;
  const OptionalArray& data;
  const Array &box, &settings;
  const OptionalArray& moments;
  const Array &rule_state, &seeds, &learning_rates, &history, &completed_steps;
  int64_t rule_kind;
  double rho;
  bool central;
  int64_t batch_size, first_step, steps, record_every;
};

#define SZMOD_RUN_ARGUMENTS                                                                   \
  RunArguments {                                                                              \
    x, constants, data, box, settings, moments, rule_state, seeds, learning_rates, history,   \
        completed_steps, rule_kind, rho, central, batch_size, first_step, steps, record_every \
  }

// `size` and `width` are the numbers of variables and of data columns that the objective expects.
template <class Objective>
void run_fused(const OpCall& call, const RunArguments& arguments, const Objective& objective,
               int64_t size, int64_t width) {
  using T = typename Objective::Scalar;
  constexpr int M = Objective::kObjectives;
  T* x = call.get_data<T>("x", arguments.x,
                          {kAny, check_range("x.shape[1] (the variable count)", size, 1)});
  const int64_t run_count = arguments.x.shape[0];
  const T* box = call.get_data<T>("box", arguments.box, {2, size});
  const Runs<T> runs{
      run_count,
      size,
      x,
      {box, box + size},
      reinterpret_cast<const Settings*>(
          call.get_data<double>("settings", arguments.settings, {run_count, kSettingsWidth})),
      call.get_data<T>("moments", arguments.moments, {run_count, 2, size}),
      call.get_data<double>("rule_state", arguments.rule_state,
                            {run_count, RuleState::get_size(M)}),
      call.get_data<int64_t>("seeds", arguments.seeds, {run_count}),
      call.get_data<int64_t>("completed_steps", arguments.completed_steps, {run_count})};

  const int64_t first_step = check_range("first_step", arguments.first_step, 0, kMaxSteps);
  const int64_t steps = check_range("steps", arguments.steps, 0, kMaxSteps);
  const int64_t record_every = check_range("record_every", arguments.record_every, 1, kMaxSteps);
  const int64_t record_count =
      ceil_div(first_step + steps, record_every) - ceil_div(first_step, record_every);
  const bool is_constant = arguments.learning_rates.shape[0] == 1;
  const Schedule schedule{
      first_step,
      steps,
      call.get_data<double>("learning_rates", arguments.learning_rates,
                            {is_constant ? 1 : steps, 2}),
      is_constant,
      call.get_data<double>("history", arguments.history, {record_count, run_count, 2, M}),
      record_every};

  const T* data = call.get_data<T>("data", arguments.data, {kAny, width});
  const int64_t row_count =
      arguments.data ? check_range("data.shape[0]", arguments.data->shape[0], 1, kMaxDataRows) : 0;
  const Rule rule{check_rule_kind(arguments.rule_kind), 0, arguments.rho, !arguments.data};
  const Batch<T> all_rows{data, width, nullptr, row_count};
  const int64_t batch_size = check_range("batch_size", arguments.batch_size, 1);
  call.launch_groups(run_count, FusedLoop<Objective>{objective, runs, schedule, rule, all_rows,
                                                     batch_size, arguments.central});
}

}  // namespace szmod::ops
