// The library of one objective that is built at run time, for the Device already defined.
//
// The including file defines `Objective`, with a function that makes it from the call's arguments:
//   static Objective make(const Constants<Scalar>& constants, int64_t size, int64_t width)
#pragma once

#include "ops/fused.h"
#include "szmod/kernels/deltas.h"

namespace szmod::ops {

// Flat tensors on the device of x, with its dtype.
template <class T>
struct Constants {
  const OpCall& call;
  const Arrays& arrays;

  const T* get(int64_t index, int64_t size) const {
    check_range("len(constants)", arrays.size(), index + 1);
    return call.get_data<T>("constants", arrays[index], {size});
  }
};

template <class Objective>
Objective make_objective(const OpCall& call, const Array& x, const Arrays& constants,
                         const OptionalArray& data) {
  call.get_data<typename Objective::Scalar>("x", x, {kAny, kAny});
  return Objective::make({call, constants}, x.shape[1], data ? data->shape[1] : 0);
}

template <class Objective>
void run_objective(SZMOD_RUN_PARAMETERS) {
  const OpCall call("x", x);
  run_fused(call, SZMOD_RUN_ARGUMENTS, make_objective<Objective>(call, x, constants, data),
            x.shape[1], data ? data->shape[1] : 0);
}

template <class Objective>
void sweep_objective(SZMOD_SWEEP_PARAMETERS) {
  using T = typename Objective::Scalar;
  constexpr int M = Objective::kObjectives;
  const OpCall call("x", x);
  const Objective objective = make_objective<Objective>(call, x, constants, data);
  const int64_t point_count = x.shape[0], size = x.shape[1];
  const Batch<T> batch{call.get_data<T>("data", data, {kAny, kAny}), data ? data->shape[1] : 0,
                       nullptr, data ? data->shape[0] : 0};
  const int64_t side_count = perturbed ? perturbed->shape[0] : 0;
  if (perturbed && !deltas) throw_argument_error("deltas", "a tensor if perturbed is one", "None");
  call.launch_groups(point_count,
                     EvaluateDeltas<Objective>{
                         objective, call.get_data<T>("x", x, {perturbed ? 1 : point_count, size}),
                         size, batch, call.get_data<T>("values", values, {point_count, M}),
                         side_count, call.get_data<T>("perturbed", perturbed, {kAny, size}),
                         call.get_data<T>("deltas", deltas, {side_count, M, size})});
}

}  // namespace szmod::ops

// A library has the op `run` or `sweep`, or both; each one takes seconds to compile.
#define SZMOD_EXPORT_OP(name, Objective)                                       \
  extern "C" __attribute__((visibility("default"))) auto szmod_##name##_op() { \
    return &szmod::ops::name##_objective<Objective>;                           \
  }
