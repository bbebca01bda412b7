// What a launch takes from torch: the device, its current stream and the caching allocator.
//
// It uses torch's stable C interface, whose header compiles faster than the C++ wrappers do.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace szmod {

class CudaContext {
  template <class Handle>
  using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, AOTITorchError (*)(Handle)>;

 public:
  static constexpr bool kUsesHostMemory = false;

  template <class T>
  struct Scratch {
    UniqueHandle<AtenTensorHandle> tensor;
    void* data;
    T* get() const { return static_cast<T*>(data); }
  };

  explicit CudaContext(int index) : index_(index), guard_(nullptr, aoti_torch_delete_device_guard) {
    DeviceGuardHandle guard = nullptr;
    check_call(aoti_torch_create_device_guard(index, &guard), "select the device");
    guard_.reset(guard);
  }

  // The allocator orders reuse by stream, so this may be released while kernels still run.
  template <class T>
  Scratch<T> allocate_scratch(int64_t count) const {
    Scratch<T> result{{nullptr, aoti_torch_delete_tensor_object}, nullptr};
    if (count == 0) return result;
    const int64_t size = count * int64_t(sizeof(T)), stride = 1;
    AtenTensorHandle tensor = nullptr;
    // The stable ABI returns only an error code, and batch size finders match torch's message.
    if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                 aoti_torch_device_type_cuda(), index_, &tensor) != 0) {
      throw std::runtime_error("CUDA out of memory. torch could not allocate " +
                               std::to_string(size) + " bytes of scratch memory for szmod");
    }
    result.tensor.reset(tensor);
    check_call(aoti_torch_get_data_ptr(tensor, &result.data), "get the address of scratch memory");
    return result;
  }

  int get_index() const { return index_; }

  cudaStream_t get_stream() const {
    void* stream = nullptr;
    check_call(aoti_torch_get_current_cuda_stream(index_, &stream), "get the current stream");
    return static_cast<cudaStream_t>(stream);
  }

 private:
  void check_call(AOTITorchError error, const char* action) const {
    if (error == AOTI_TORCH_SUCCESS) return;
    throw std::runtime_error(std::string("torch could not ") + action +
                             " on cuda:" + std::to_string(index_));
  }

  int index_;
  UniqueHandle<DeviceGuardHandle> guard_;
};

}  // namespace szmod
