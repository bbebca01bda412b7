// szmod_ext._native: direct calls of a library's ops, and the probe loop for a Python function.
#include "bindings/probe_loop.h"
#include "ops/table.h"
#include "szmod/rules.h"

namespace szmod::bindings {
namespace {

// Other Python threads may run meanwhile; the caller's arguments keep the tensors alive.
py::module_ bind_op_table(uintptr_t address) {
  const OpTable& table = *reinterpret_cast<const OpTable*>(address);
  *table.argument_error_handler = [](const char* message) { throw py::value_error(message); };
  py::module_ ops = py::module_::import("types").attr("ModuleType")("szmod_ext.direct");
#define SZMOD_BIND_OP(name, schema, parameters) \
  ops.def(#name, table.name, py::call_guard<py::gil_scoped_release>(), #name schema);
  SZMOD_OPS(SZMOD_BIND_OP)
#undef SZMOD_BIND_OP
  return ops;
}

template <class Op>
py::cpp_function bind_op(uintptr_t address) {
  return py::cpp_function(reinterpret_cast<Op*>(address), py::call_guard<py::gil_scoped_release>());
}

// The numbers that Python needs to fill the tables that kernels read.
void export_layouts(py::module_& module) {
  const py::object namespace_type = py::module_::import("types").attr("SimpleNamespace");
  const auto get_column = [](size_t offset) { return offset / sizeof(double); };
  using namespace py::literals;
  module.attr("Setting") =
      namespace_type("RATE"_a = get_column(offsetof(Settings, learning_rate)),
                     "BETA1"_a = get_column(offsetof(Settings, beta1)),
                     "BETA2"_a = get_column(offsetof(Settings, beta2)),
                     "UPDATE_COUNT"_a = get_column(offsetof(Settings, update_count)),
                     "STEP_SIZE"_a = get_column(offsetof(Settings, step_size)),
                     "RELATIVE_STEP_SIZE"_a = get_column(offsetof(Settings, relative_step_size)),
                     "RESOLUTION"_a = get_column(offsetof(Settings, resolution)),
                     "LOW"_a = get_column(offsetof(Settings, low)),
                     "HIGH"_a = get_column(offsetof(Settings, high)), "WIDTH"_a = kSettingsWidth);
  module.attr("RuleKind") = namespace_type(
      "STATIC"_a = int(RuleKind::kStatic), "MODO"_a = int(RuleKind::kMoDo),
      "BALANCED"_a = int(RuleKind::kBalanced), "MIN_NORM"_a = int(RuleKind::kMinNorm));
  module.attr("RuleLayout") = namespace_type(
      "COEFFICIENTS"_a = int(RuleState::kCoefficients), "WEIGHTS"_a = int(RuleState::kWeights),
      "LAMBDA"_a = int(RuleState::kLambda), "ROW_COUNT"_a = int(RuleState::kRowCount),
      "SCALAR_COUNT"_a = RuleState::kScalarCount);
  module.attr("MAX_OBJECTIVES") = kMaxObjectives;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  import_torch();
  module.def("bind", bind_op_table,
             "The ops of the table at this address, as functions of tensors.");
  module.def("bind_run", bind_op<void(SZMOD_RUN_PARAMETERS)>);
  module.def("bind_sweep", bind_op<void(SZMOD_SWEEP_PARAMETERS)>);
  module.def("read_losses", read_losses);
  module.def("run_probe_loop", run_probe_loop);
  export_layouts(module);
}

}  // namespace szmod::bindings
