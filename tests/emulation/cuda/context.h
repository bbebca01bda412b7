// Replaces csrc/cuda/context.h: the "device" is host memory.
#pragma once

#include <cuda_runtime.h>

namespace szmod {

class CudaContext {
 public:
  static constexpr bool kUsesHostMemory = true;

  explicit CudaContext(int) {}

  // Filled with NaN, so that an uninitialized read changes the results.
  template <class T>
  std::unique_ptr<T[]> allocate_scratch(int64_t count) const {
    std::unique_ptr<T[]> memory(new T[count]);
    memset(memory.get(), 0xff, count * sizeof(T));
    return memory;
  }

  int get_index() const { return 0; }
  cudaStream_t get_stream() const { return nullptr; }
};

}  // namespace szmod
