// Registers ops with torch's dispatcher, through the stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "ops/array.h"

namespace szmod::dispatcher {

using torch::stable::Tensor;

inline Dtype get_dtype(const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Half: return Dtype::kFloat16;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Float: return Dtype::kFloat32;
    case ScalarType::Double: return Dtype::kFloat64;
    case ScalarType::Long: return Dtype::kInt64;
    default: return Dtype::kOther;
  }
}

// For each parameter type of an op: the type that torch passes, and the conversion from it.
template <class Parameter>
struct Argument {
  using TorchType = Parameter;
  static Parameter convert(TorchType value) { return value; }
};

template <>
struct Argument<const Array&> {
  using TorchType = Tensor;
  static Array convert(const Tensor& tensor) {
    return {tensor.data_ptr(),
            get_dtype(tensor),
            tensor.is_cpu() ? kHost : tensor.get_device_index(),
            int(tensor.dim()),
            tensor.sizes().data(),
            tensor.strides().data()};
  }
};

template <>
struct Argument<const OptionalArray&> {
  using TorchType = std::optional<Tensor>;
  static OptionalArray convert(const TorchType& tensor) {
    return tensor ? OptionalArray(Argument<const Array&>::convert(*tensor)) : std::nullopt;
  }
};

template <>
struct Argument<const Arrays&> {
  using TorchType = std::vector<Tensor>;
  static Arrays convert(const TorchType& tensors) {
    Arrays arrays;
    arrays.reserve(tensors.size());
    for (const Tensor& tensor : tensors) arrays.push_back(Argument<const Array&>::convert(tensor));
    return arrays;
  }
};

template <auto Op>
struct Adapter;

template <class... Parameters, void (*Op)(Parameters...)>
struct Adapter<Op> {
  static void call(const typename Argument<Parameters>::TorchType&... arguments) {
    Op(Argument<Parameters>::convert(arguments)...);
  }
};

}  // namespace szmod::dispatcher

#define SZMOD_DEFINE_OP(name, schema, parameters) library.def(#name schema " -> ()");
#define SZMOD_IMPLEMENT_OP(name, schema, parameters) \
  library.impl(#name, TORCH_BOX(&szmod::dispatcher::Adapter<&szmod::ops::name>::call));
