// Calls into Python without pybind11's conversions.
#pragma once

#include <pybind11/pybind11.h>

namespace szmod::bindings {

namespace py = pybind11;

template <class... Arguments>
py::object call_python(py::handle function, const Arguments&... arguments) {
  PyObject* stack[] = {nullptr, arguments.ptr()...};
  PyObject* result = PyObject_Vectorcall(
      function.ptr(), stack + 1, sizeof...(Arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace szmod::bindings
