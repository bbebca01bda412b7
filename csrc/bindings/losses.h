// Reads an objective's most common result types, and leaves the rest to Python.
#pragma once

#include <pybind11/numpy.h>

#include <bit>

#include "bindings/tensors.h"

namespace szmod::bindings {

inline double load_as_double(const void* data, Dtype dtype, int64_t i) {
  switch (dtype) {
    case Dtype::kFloat16: return widen(static_cast<const Float16*>(data)[i]);
    case Dtype::kBFloat16: return widen(static_cast<const BFloat16*>(data)[i]);
    case Dtype::kFloat32: return static_cast<const float*>(data)[i];
    default: return static_cast<const double*>(data)[i];
  }
}

inline OptionalArray get_numpy_view(py::handle object) {
  // A subclass, such as a masked array, may have other values than its memory holds.
  if (Py_TYPE(object.ptr()) != py::detail::npy_api::get().PyArray_Type_) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype type = array.dtype();
  if (type.byteorder() != '=' || !(array.flags() & py::array::c_style)) return std::nullopt;
  const Dtype dtype = type.char_() == 'd'   ? Dtype::kFloat64
                      : type.char_() == 'f' ? Dtype::kFloat32
                                            : Dtype::kOther;
  return Array(const_cast<void*>(array.data()), dtype, kHost, int(array.ndim()),
               reinterpret_cast<const int64_t*>(array.shape()), nullptr);
}

class LossReader {
 public:
  std::vector<double> values;
  unsigned dtype_mask = 0;  // a bit for each Dtype that occurs

  // A number or a vector, or a sequence of numbers; at most `max_count` in total.
  bool read(py::handle result, int64_t max_count) {
    values.clear();
    dtype_mask = 0;
    PyObject* object = result.ptr();
    if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object))
      return append_item(result, max_count);
    bool is_valid = PySequence_Fast_GET_SIZE(object) <= max_count;
    for (int64_t k = 0; is_valid && k < PySequence_Fast_GET_SIZE(object); ++k) {
      is_valid = append_item(PySequence_Fast_GET_ITEM(object, k), 1);
    }
    return is_valid && !values.empty();
  }

 private:
  bool append_item(py::handle item, int64_t max_count) {
    if (PyFloat_Check(item.ptr())) {
      values.push_back(PyFloat_AS_DOUBLE(item.ptr()));
      dtype_mask |= 1u << int(Dtype::kFloat64);
      return true;
    }
    OptionalArray array = get_numpy_view(item);
    if (!array) array = get_result_view(item);
    if (!array || array->dtype > Dtype::kFloat64 || !array->is_contiguous || array->rank > 1 ||
        array->numel < 1 || array->numel > max_count) {
      return false;
    }
    for (int64_t k = 0; k < array->numel; ++k)
      values.push_back(load_as_double(array->data, array->dtype, k));
    dtype_mask |= 1u << int(array->dtype);
    return true;
  }
};

// The losses and their common Dtype as an integer, or None.
inline std::optional<std::pair<std::vector<double>, int>> read_losses(py::handle result,
                                                                      int64_t max_count) {
  LossReader reader;
  if (!reader.read(result, max_count) || !std::has_single_bit(reader.dtype_mask))
    return std::nullopt;
  return std::pair(std::move(reader.values), std::countr_zero(reader.dtype_mask));
}

}  // namespace szmod::bindings
