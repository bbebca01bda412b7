// A torch-free view of a tensor: what every op takes, through either binding.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "szmod/storage.h"

namespace szmod {

constexpr int kHost = -1;

struct Array {
  static constexpr int kMaxAxes = 4;

  void* data;
  Dtype dtype;
  int device;  // kHost, or the index of a GPU
  int rank;
  bool is_contiguous;
  int64_t shape[kMaxAxes];
  int64_t numel;

  // `strides` may be null for a contiguous tensor.
  Array(void* data, Dtype dtype, int device, int rank, const int64_t* sizes, const int64_t* strides)
      : data(data),
        dtype(dtype),
        device(device),
        rank(rank),
        is_contiguous(true),
        shape{},
        numel(1) {
    for (int axis = rank - 1; axis >= 0; --axis) {
      if (axis < kMaxAxes) shape[axis] = sizes[axis];
      is_contiguous &= !strides || sizes[axis] == 1 || strides[axis] == numel;
      numel *= sizes[axis];
    }
    is_contiguous |= numel == 0;
  }
};

using Arrays = std::vector<Array>;
using OptionalArray = std::optional<Array>;

inline std::string format_dtype(Dtype dtype) {
  const char* names[] = {"float16", "bfloat16", "float32", "float64", "int64", "another dtype"};
  return names[int(dtype)];
}

inline std::string format_device(int device) {
  return device == kHost ? "cpu" : "cuda:" + std::to_string(device);
}

}  // namespace szmod
