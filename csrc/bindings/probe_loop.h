// The loop over the coordinate probes of an opaque Python function, for variables on the host.
#pragma once

#include "bindings/calls.h"
#include "bindings/losses.h"
#include "szmod/kernels/probes.h"

namespace szmod::bindings {

// Holds one variable at a probe's value, and restores its exact bits.
class PerturbedVariable {
 public:
  PerturbedVariable(const Array& tensor, int64_t index, double perturbed_value)
      : element_size_(get_element_size(tensor.dtype)),
        address_(static_cast<char*>(tensor.data) + index * element_size_) {
    memcpy(saved_, address_, element_size_);
    switch (tensor.dtype) {
      case Dtype::kFloat16: store<Float16>(perturbed_value); break;
      case Dtype::kBFloat16: store<BFloat16>(perturbed_value); break;
      case Dtype::kFloat32: store<float>(perturbed_value); break;
      default: store<double>(perturbed_value);
    }
  }
  PerturbedVariable(const PerturbedVariable&) = delete;
  ~PerturbedVariable() { memcpy(address_, saved_, element_size_); }

 private:
  template <class S>
  void store(double perturbed_value) {
    *reinterpret_cast<S*>(address_) = narrow<S>(Real<S>(perturbed_value));
  }

  int element_size_;
  char* address_;
  char saved_[8];
};

template <class... Arguments>
[[noreturn]] void throw_value_error(const char* format, const Arguments&... arguments) {
  throw py::value_error(std::string(py::str(format).format(arguments...)));
}

template <class... Arguments>
void check_argument(bool condition, const char* format, const Arguments&... arguments) {
  if (!condition) throw_value_error(format, arguments...);
}

inline void check_host_array(const char* name, const Array& array, Dtype dtype, int rank) {
  if (array.device != kHost) {
    throw_value_error("{} must be on cpu, got {}", name, format_device(array.device));
  }
  if (array.dtype != dtype) {
    throw_value_error("{} must be {}, got {}", name, format_dtype(dtype),
                      format_dtype(array.dtype));
  }
  check_argument(array.rank == rank, "{}.ndim must be {}, got {}", name, rank, array.rank);
  check_argument(array.is_contiguous, "{} must be contiguous, got a non-contiguous tensor", name);
}

// Fills rows first_probe + i * stride of `values`, and stops after one that is not finite.
// `indices` ascend through all of `views`, which may be non-contiguous. `parse` turns any result
// into a list of M floats or raises. `reset` and `increment_version` may be None.
inline void run_probe_loop(py::handle function, py::handle parse, py::handle reset,
                           py::handle increment_version, const py::list& views,
                           const Array& stencil_array, const OptionalArray& indices,
                           const Array& values, int64_t first_probe, int64_t stride) {
  check_host_array("stencil", stencil_array, Dtype::kFloat64, 2);
  check_host_array("values", values, Dtype::kFloat64, 2);
  const Stencil stencil{static_cast<double*>(stencil_array.data), stencil_array.shape[1],
                        int(stencil_array.shape[0]) - 1};
  check_argument(stencil.side_count == 1 || stencil.side_count == 2,
                 "stencil.shape[0] must be 2 or 3, got {}", stencil_array.shape[0]);
  check_argument(values.shape[0] == stencil.get_probe_count(), "values.shape[0] must be {}, got {}",
                 stencil.get_probe_count(), values.shape[0]);
  check_argument(first_probe >= 1, "first_probe must be at least 1, got {}", first_probe);
  check_argument(stride >= 1, "stride must be at least 1, got {}", stride);
  stride = min(stride, values.shape[0]);  // so that probe + stride cannot overflow
  if (indices) {
    check_host_array("indices", *indices, Dtype::kInt64, 1);
    check_argument(indices->numel == stencil.column_count, "indices.shape[0] must be {}, got {}",
                   stencil.column_count, indices->numel);
  }
  const auto tensors = views.cast<Arrays>();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device != kHost) {
      throw_value_error("views[{}] must be on cpu, got {}", i, format_device(tensors[i].device));
    }
    if (tensors[i].dtype > Dtype::kFloat64) {
      throw_value_error("views[{}] must be floating point, got {}", i,
                        format_dtype(tensors[i].dtype));
    }
  }

  const int64_t objective_count = values.shape[1];
  LossReader reader;
  const auto read_result = [&](py::handle result) {
    return reader.read(result, objective_count) && std::ssize(reader.values) == objective_count;
  };
  size_t tensor_index = 0;
  int64_t tensor_start = 0;
  for (int64_t probe = first_probe; probe < values.shape[0]; probe += stride) {
    check_signals();
    const int64_t column = stencil.get_column(probe);
    const int64_t index = indices ? static_cast<const int64_t*>(indices->data)[column] : column;
    const size_t previous_tensor_index = tensor_index;
    while (tensor_index < tensors.size() && index >= tensor_start + tensors[tensor_index].numel) {
      tensor_start += tensors[tensor_index++].numel;
    }
    check_argument(tensor_index < tensors.size(),
                   "the index in column {} must be below the {} elements of views, got {}", column,
                   tensor_start, index);
    check_argument(index >= tensor_start,
                   "indices must be nonnegative and ascending, got {} in column {}", index, column);
    if (!reset.is_none()) call_python(reset);
    int64_t offset = index - tensor_start;
    if (!tensors[tensor_index].is_contiguous)
      offset = get_element_offset(*to_dltensor(views[tensor_index]), offset);
    const PerturbedVariable perturbed(tensors[tensor_index], offset,
                                      stencil.get_perturbed_value(probe));
    if (!increment_version.is_none()) {
      if (previous_tensor_index != tensor_index)
        call_python(increment_version, views[previous_tensor_index]);
      call_python(increment_version, views[tensor_index]);
    }
    const py::object result = call_python(function);
    if (!read_result(result)) {
      const py::object parsed = call_python(parse, result);
      check_argument(read_result(parsed), "parse must return {} floats, got {!r}", objective_count,
                     parsed);
    }
    double* row = static_cast<double*>(values.data) + probe * objective_count;
    bool is_row_finite = true;
    for (int64_t k = 0; k < objective_count; ++k)
      is_row_finite &= is_finite(row[k] = reader.values[k]);
    if (!is_row_finite) return;
  }
}

}  // namespace szmod::bindings
