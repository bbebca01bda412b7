// Reads torch tensors through DLPack's C exchange interface, which needs no torch library.
#pragma once

#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/array.h"

namespace szmod::bindings {

namespace py = pybind11;

struct TorchApi {
  PyTypeObject* tensor_type;
  const DLPackExchangeAPI* exchange;
};

inline TorchApi torch_api;

inline void import_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  torch_api.exchange = type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  torch_api.tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline Dtype convert_dtype(DLDataType type) {
  if (type.code == kDLBfloat) return Dtype::kBFloat16;
  if (type.code == kDLInt && type.bits == 64) return Dtype::kInt64;
  if (type.code != kDLFloat) return Dtype::kOther;
  return type.bits == 64 ? Dtype::kFloat64 : type.bits == 32 ? Dtype::kFloat32 : Dtype::kFloat16;
}

inline int get_element_size(Dtype dtype) {
  return dtype < Dtype::kFloat32 ? 2 : dtype == Dtype::kFloat32 ? 4 : 8;
}

// Empty unless `object` is a CPU or CUDA tensor that DLPack can describe.
inline std::optional<DLTensor> to_dltensor(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), torch_api.tensor_type)) return std::nullopt;
  DLTensor tensor;
  if (torch_api.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDA)
    return std::nullopt;
  return tensor;
}

// Empty unless `object` is a tensor with ordinary memory.
inline OptionalArray get_view(py::handle object) {
  const auto tensor = to_dltensor(object);
  if (!tensor) return std::nullopt;
  const Array array(static_cast<char*>(tensor->data) + tensor->byte_offset,
                    convert_dtype(tensor->dtype),
                    tensor->device.device_type == kDLCPU ? kHost : tensor->device.device_id,
                    tensor->ndim, tensor->shape, tensor->strides);
  if (!tensor->data && array.numel) return std::nullopt;
  return array;
}

// The same for memory that the host can read.
inline OptionalArray get_host_view(py::handle object) {
  const OptionalArray array = get_view(object);
  return array && array->device == kHost ? array : std::nullopt;
}

// The same for what an objective returns. DLPack ignores the lazy minus sign of z.conj().imag.
inline OptionalArray get_result_view(py::handle object) {
  static const py::handle is_neg = PyUnicode_InternFromString("is_neg");
  const OptionalArray array = get_host_view(object);
  // Such a view is non-contiguous, and so is not read, unless it has one element.
  const bool is_negated = array && array->numel == 1 && object.attr(is_neg)().ptr() == Py_True;
  return is_negated ? std::nullopt : array;
}

// The storage offset, in elements, of the element with this row-major index.
inline int64_t get_element_offset(const DLTensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor.ndim - 1; axis >= 0; index /= tensor.shape[axis--]) {
    offset += index % tensor.shape[axis] * tensor.strides[axis];
  }
  return offset;
}

}  // namespace szmod::bindings

namespace pybind11::detail {

template <>
struct type_caster<szmod::Array> {
  static constexpr auto name = const_name("torch.Tensor");
  template <class T>
  using cast_op_type = szmod::Array&;

  bool load(handle source, bool) { return bool(value = szmod::bindings::get_view(source)); }
  operator szmod::Array&() { return *value; }

  szmod::OptionalArray value;
};

}  // namespace pybind11::detail
