// The subset of CUDA that runs szmod's kernels unchanged on a CPU. Environment variables:
//   SZMOD_EMULATED_MULTIPROCESSORS   the size of the device; by default 3
//   SZMOD_EMULATED_LAUNCH_LOG        a file that gets a line for each launch
//   SZMOD_EMULATED_DRY_RUN           if set, a launch is checked and logged, and then fails
#pragma once

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "scheduler.h"

#define SZMOD_EMULATED_CUDA
#define CUDART_VERSION 0
#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

using cudaStream_t = void*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure,
  cudaErrorNotPermitted
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNotPermitted) return "this is a dry run";
  return error == cudaErrorLaunchFailure ? "a barrier was not reached by all threads"
                                         : "invalid configuration";
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  const char* count = getenv("SZMOD_EMULATED_MULTIPROCESSORS");
  *value = count ? atoi(count) : 3;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t) {
  memset(data, value, size);
  return cudaSuccess;
}

inline void __syncthreads() { emulation::suspend(emulation::State::kAtBlockBarrier); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  emulation::Fiber& fiber = emulation::get_current_fiber();
  fiber.mask = mask, fiber.sent = value, fiber.distance = distance;
  emulation::suspend(emulation::State::kAtWarpBarrier);
  return T(fiber.received);
}

inline void __syncwarp(unsigned mask) { __shfl_xor_sync(mask, 0.0, 0); }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  constexpr unsigned kMaxBlockSize = 1024, kMaxSharedBytes = 48 << 10, kResidentThreads = 512;
  const unsigned block_count = config->gridDim.x, block_size = config->blockDim.x;
  const bool is_cooperative = config->numAttrs > 0;
  int multiprocessor_count;
  cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, 0);
  if (block_count == 0 || block_size == 0 || block_size > kMaxBlockSize ||
      block_size % emulation::kWarpSize != 0 || config->dynamicSmemBytes > kMaxSharedBytes ||
      (is_cooperative && block_count > multiprocessor_count * (kResidentThreads / block_size))) {
    return cudaErrorInvalidConfiguration;
  }
  if (const char* path = getenv("SZMOD_EMULATED_LAUNCH_LOG")) {
    std::ofstream(path, std::ios::app)
        << block_count << ' ' << block_size << ' ' << is_cooperative << '\n';
  }
  if (getenv("SZMOD_EMULATED_DRY_RUN")) return cudaErrorNotPermitted;
  blockDim = block_size;
  emulation::kernel = [&] { kernel(arguments...); };
  return emulation::run_grid(block_count, is_cooperative ? block_count : 1,
                             config->dynamicSmemBytes)
             ? cudaSuccess
             : cudaErrorLaunchFailure;
}
