// Every op, declared once: its name, its schema and its C++ signature.
//
// Ops return nothing and write into tensors marked (a!). docs/architecture.md gives the shapes.
#pragma once

#include "ops/array.h"

// The variables: flat tensors, their bounds as arrays (or none), and a CPU table of Settings.
#define SZMOD_BOX_SCHEMA "Tensor[] low, Tensor[] high, Tensor settings"
#define SZMOD_VARIABLES \
  const Arrays &x, const Arrays &low, const Arrays &high, const Array &settings

#define SZMOD_RUN_SCHEMA                                                                     \
  "(Tensor(a!) x, Tensor[] constants, Tensor? data, Tensor box, Tensor settings, "           \
  "Tensor(b!)? moments, Tensor(c!) rule_state, Tensor seeds, Tensor learning_rates, "        \
  "Tensor(d!) history, Tensor(e!) completed_steps, int rule_kind, float rho, bool central, " \
  "int batch_size, int first_step, int steps, int record_every)"
#define SZMOD_RUN_PARAMETERS                                                            \
  const Array &x, const Arrays &constants, const OptionalArray &data, const Array &box, \
      const Array &settings, const OptionalArray &moments, const Array &rule_state,     \
      const Array &seeds, const Array &learning_rates, const Array &history,            \
      const Array &completed_steps, int64_t rule_kind, double rho, bool central,        \
      int64_t batch_size, int64_t first_step, int64_t steps, int64_t record_every

// Only the libraries that are built at run time have this op.
#define SZMOD_SWEEP_PARAMETERS                                                             \
  const Array &x, const Arrays &constants, const OptionalArray &data, const Array &values, \
      const OptionalArray &perturbed, const OptionalArray &deltas

// clang-format off
#define SZMOD_OPS(OP)                                                                              \
  OP(place_probes,                                                                                 \
     "(Tensor[] x, " SZMOD_BOX_SCHEMA ", Tensor(a!) stencil, Tensor(b!) underflow)",               \
     (SZMOD_VARIABLES, const Array& stencil, const Array& underflow))                              \
  OP(form_points,                                                                                  \
     "(Tensor x, Tensor stencil, Tensor? indices, int first_probe, Tensor(a!) points)",            \
     (const Array& x, const Array& stencil, const OptionalArray& indices, int64_t first_probe,     \
      const Array& points))                                                                        \
  OP(differences,                                                                                  \
     "(Tensor values, Tensor stencil, Tensor(a!) jacobian, Tensor(b!) summary, "                   \
     "bool are_differences=False)",                                                                \
     (const Array& values, const Array& stencil, const Array& jacobian, const Array& summary,      \
      bool are_differences))                                                                       \
  OP(mark_free,                                                                                    \
     "(Tensor[] x, " SZMOD_BOX_SCHEMA ", Tensor first_jacobian, Tensor second_jacobian, "          \
     "Tensor rule_state, Tensor(a!) mask)",                                                        \
     (SZMOD_VARIABLES, const Array& first_jacobian, const Array& second_jacobian,                  \
      const Array& rule_state, const Array& mask))                                                 \
  OP(weigh,                                                                                        \
     "(Tensor first_jacobian, Tensor? second_jacobian, Tensor? mask, Tensor rule_state, "          \
     "Tensor(a!) proposed_state, int rule_kind, float learning_rate, float rho, float scale)",     \
     (const Array& first_jacobian, const OptionalArray& second_jacobian,                           \
      const OptionalArray& mask, const Array& rule_state, const Array& proposed_state,             \
      int64_t rule_kind, double learning_rate, double rho, double scale))                          \
  OP(combine, "(Tensor jacobian, Tensor rule_state, float scale, Tensor(a!) combined)",            \
     (const Array& jacobian, const Array& rule_state, double scale, const Array& combined))        \
  OP(update,                                                                                       \
     "(Tensor(a!)[] x, " SZMOD_BOX_SCHEMA ", Tensor(b!)[] moments, Tensor jacobian, "              \
     "Tensor rule_state, int seed, int step)",                                                     \
     (SZMOD_VARIABLES, const Arrays& moments, const Array& jacobian, const Array& rule_state,      \
      int64_t seed, int64_t step))                                                                 \
  OP(perturb,                                                                                      \
     "(Tensor(a!)[] x, " SZMOD_BOX_SCHEMA ", Tensor[] origin, int seed, int step, "                \
     "int direction, bool is_negated)",                                                            \
     (SZMOD_VARIABLES, const Arrays& origin, int64_t seed, int64_t step, int64_t direction,        \
      bool is_negated))                                                                            \
  OP(update_random,                                                                                \
     "(Tensor(a!)[] x, " SZMOD_BOX_SCHEMA ", Tensor(b!)[] moments, Tensor coefficients, "          \
     "int seed, int step, int first_direction)",                                                   \
     (SZMOD_VARIABLES, const Arrays& moments, const Array& coefficients, int64_t seed,             \
      int64_t step, int64_t first_direction))                                                      \
  OP(estimate_random,                                                                              \
     "(Tensor[] x, " SZMOD_BOX_SCHEMA ", Tensor coefficients, int seed, int step, "                \
     "int first_direction, Tensor(a!) estimate)",                                                  \
     (SZMOD_VARIABLES, const Array& coefficients, int64_t seed, int64_t step,                      \
      int64_t first_direction, const Array& estimate))                                             \
  OP(project_simplex, "(Tensor rows, Tensor(a!) projected)",                                       \
     (const Array& rows, const Array& projected))                                                  \
  OP(min_norm, "(Tensor jacobians, Tensor(a!) weights)",                                           \
     (const Array& jacobians, const Array& weights))                                               \
  OP(draw_rows, "(Tensor(a!) row_indices, int population_size, int seed, int first_step)",         \
     (const Array& row_indices, int64_t population_size, int64_t seed, int64_t first_step))        \
  OP(shuffle, "(Tensor(a!) indices, int size, int first_position, int seed, int epoch)",           \
     (const Array& indices, int64_t size, int64_t first_position, int64_t seed, int64_t epoch))    \
  OP(run_quadratic, SZMOD_RUN_SCHEMA, (SZMOD_RUN_PARAMETERS))                                      \
  OP(run_toy, SZMOD_RUN_SCHEMA, (SZMOD_RUN_PARAMETERS))
// clang-format on

namespace szmod {

constexpr int kMaxObjectives = 1024;

// Throws the exception for an invalid argument. The Python module installs one that torch's
// dispatcher raises as ValueError; from torch 2.16 on, std::invalid_argument is a RuntimeError.
using ArgumentErrorHandler = void (*)(const char* message);
inline ArgumentErrorHandler argument_error_handler = nullptr;

// A library's ops, for the direct binding, which saves the dispatcher's few microseconds.
struct OpTable {
  ArgumentErrorHandler* argument_error_handler;
#define SZMOD_TABLE_ENTRY(name, schema, parameters) void(*name) parameters;
  SZMOD_OPS(SZMOD_TABLE_ENTRY)
#undef SZMOD_TABLE_ENTRY
};

}  // namespace szmod
