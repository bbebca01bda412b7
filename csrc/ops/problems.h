// The fused loop on the built-in problems. Their small constants are float64 CPU tensors.
#pragma once

#include "ops/fused.h"
#include "szmod/objectives/quadratic.h"
#include "szmod/objectives/toy.h"

namespace szmod::ops {

inline const double* get_host_constants(const char* name, const Array& array, Shape shape) {
  return static_cast<const double*>(check_array(name, array, Dtype::kFloat64, kHost, shape));
}

template <class T, int M>
void run_typed_quadratic(const OpCall& call, const RunArguments& arguments) {
  const int64_t size = arguments.constants[1].numel;
  Quadratic<T, M> objective{call.get_data<T>("constants[0]", arguments.constants[0], {size, size}),
                            call.get_data<T>("constants[1]", arguments.constants[1], {size}),
                            {},
                            {},
                            size};
  const double* factors = get_host_constants("constants[2]", arguments.constants[2], {2, M});
  for (int k = 0; k < M; ++k) objective.b1[k] = T(factors[k]), objective.b2[k] = T(factors[M + k]);
  run_fused(call, arguments, objective, size, size);
}

// constants = (A, its diagonal, the rows b1 and b2).
inline void run_quadratic(SZMOD_RUN_PARAMETERS) {
  const OpCall call("x", x);
  check_range("len(constants)", constants.size(), 3, 3);
  const bool has_two_objectives =
      check_range("constants[2].shape[1] (the objective count)", constants[2].shape[1], 2, 3) == 2;
  dispatch_real("x", x, [&](auto type_tag) {
    using T = decltype(type_tag);
    (has_two_objectives ? run_typed_quadratic<T, 2>
                        : run_typed_quadratic<T, 3>)(call, SZMOD_RUN_ARGUMENTS);
  });
}

// constants = ((shift_sign, quadratic_weight),).
inline void run_toy(SZMOD_RUN_PARAMETERS) {
  const OpCall call("x", x);
  check_range("len(constants)", constants.size(), 1, 1);
  const double* parameters = get_host_constants("constants[0]", constants[0], {2});
  dispatch_real("x", x, [&](auto type_tag) {
    using T = decltype(type_tag);
    run_fused(call, SZMOD_RUN_ARGUMENTS, Toy<T>{T(parameters[0]), T(parameters[1])}, 2, 2);
  });
}

}  // namespace szmod::ops
