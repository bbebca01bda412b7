// Launches and scratch memory on a GPU, on torch's current stream. cpu/device.h describes them.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/context.h"
#include "cuda/group.h"
#include "cuda/layout.h"
#include "cuda/strip.h"

namespace szmod {

constexpr int kLaneBlockSize = 64;

// A kernel may have `kNeedsThreadBlock`, if it cannot take any other group.
template <class Kernel>
concept NeedsThreadBlock = Kernel::kNeedsThreadBlock;

// Where the groups of one launch have their memory.
struct GroupMemory {
  char* workspaces;  // null if they are in dynamic shared memory
  int64_t workspace_stride;
  double* grid_memory;

  SZMOD_KERNEL char* get_workspace(int64_t index, int index_in_block, int shared_offset) const {
    return workspaces ? workspaces + index * workspace_stride
                      : get_dynamic_shared() + shared_offset + index_in_block * workspace_stride;
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kMaxBlockSize)
    szmod_run_blocks(const __grid_constant__ Kernel kernel, int64_t first_block) {
  kernel(ThreadBlock{}, get_shared<typename Kernel::Shared>(), first_block + blockIdx.x);
}

template <class Kernel>
__global__ void __launch_bounds__(kLaneBlockSize, kResidentThreads / kLaneBlockSize)
    szmod_run_lane_groups(const __grid_constant__ Kernel kernel, int64_t count, int log2_size,
                          GroupMemory memory, int shared_offset, int64_t first_block) {
  const int index_in_block = threadIdx.x >> log2_size;
  const int64_t index = (first_block + blockIdx.x) * (kLaneBlockSize >> log2_size) + index_in_block;
  if (index >= count) return;
  kernel(LaneGroup(log2_size),
         reinterpret_cast<typename Kernel::Shared*>(get_dynamic_shared())[index_in_block],
         memory.get_workspace(index, index_in_block, shared_offset), index);
}

template <class Kernel>
__global__ void __launch_bounds__(kMaxBlockSize, kResidentThreads / kMaxBlockSize)
    szmod_run_block_groups(const __grid_constant__ Kernel kernel, int block_count,
                           GroupMemory memory, int64_t first_block) {
  const int64_t index = first_block + blockIdx.x / block_count;
  auto& shared = get_shared<typename Kernel::Shared>();
  char* workspace = memory.get_workspace(index, 0, 0);
  if constexpr (NeedsThreadBlock<Kernel>) {
    kernel(ThreadBlock{}, shared, workspace, index);
  } else {
    const int64_t offset = block_count > 1 ? index * GridThreads::get_memory_size(block_count) : 0;
    kernel(BlockGroup(block_count, memory.grid_memory + offset), shared, workspace, index);
  }
}

class Device : public CudaContext {
 public:
  static constexpr int64_t kMaxSumBlocks = 4096;

  using CudaContext::CudaContext;

  template <class Kernel>
  void launch(int64_t count, int64_t, const Kernel& kernel, int64_t width = kMaxBlockSize) const {
    const int64_t warp_count =
        clamp<int64_t>(ceil_div(width, kWarpSize), 1, kMaxBlockSize / kWarpSize);
    launch_grid({count, int(warp_count * kWarpSize)}, szmod_run_blocks<Kernel>, kernel);
  }

  template <class Kernel>
  void launch_groups(int64_t count, const Kernel& kernel) const {
    if (count == 0) return;
    const Workload workload = kernel.get_workload();
    int multiprocessor_count = 0;
    check_cuda(
        cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, get_index()));
    Layout layout = choose_layout(count, workload, multiprocessor_count);
    if constexpr (NeedsThreadBlock<Kernel>) {
      layout = {max(layout.thread_count, kWarpSize)};
    } else if (layout.thread_count <= kWarpSize) {
      return launch_lane_groups(count, layout.thread_count, workload.workspace_bytes, kernel);
    }
    launch_block_groups(count, layout, workload.workspace_bytes, kernel);
  }

 private:
  // What one thread may use, so that shared memory does not lower the number of resident threads.
  static constexpr int kSharedBytesPerThread = 352, kMaxDynamicSharedBytes = 40 << 10;

  struct Grid {
    int64_t block_count;
    int block_size;
    int64_t shared_bytes = 0;
    bool is_cooperative = false;
  };

  template <class Kernel>
  void launch_lane_groups(int64_t count, int lane_count, int64_t workspace_bytes,
                          const Kernel& kernel) const {
    constexpr int kSharedSize = sizeof(typename Kernel::Shared);
    static_assert(kSharedSize <= kWarpSize * kSharedBytesPerThread);
    while (kSharedSize > lane_count * kSharedBytesPerThread) lane_count *= 2;
    const int groups_per_block = kLaneBlockSize / lane_count;
    // An odd number of doubles puts the groups of a warp in different banks.
    const int64_t stride = (ceil_div(workspace_bytes, 8) | 1) * 8;
    const bool is_shared = kSharedSize + stride <= lane_count * kSharedBytesPerThread;
    const auto workspaces = allocate_scratch<char>(is_shared ? 0 : count * stride);
    const int shared_offset = int(ceil_div(groups_per_block * kSharedSize, 8) * 8);
    launch_grid({ceil_div(count, groups_per_block), kLaneBlockSize,
                 shared_offset + (is_shared ? groups_per_block * stride : 0)},
                szmod_run_lane_groups<Kernel>, kernel, count, floor_log2(lane_count),
                GroupMemory{is_shared ? nullptr : workspaces.get(), stride, nullptr},
                shared_offset);
  }

  template <class Kernel>
  void launch_block_groups(int64_t count, Layout layout, int64_t workspace_bytes,
                           const Kernel& kernel) const {
    const bool is_cooperative = layout.block_count > 1;
    const int64_t stride = ceil_div(workspace_bytes, 128) * 128;
    // An objective that needs a block may have shared memory of its own.
    const bool is_shared =
        !is_cooperative && !NeedsThreadBlock<Kernel> &&
        stride <= min(layout.thread_count * kSharedBytesPerThread, kMaxDynamicSharedBytes);
    const auto workspaces = allocate_scratch<char>(is_shared ? 0 : count * stride);
    const int64_t grid_memory_size =
        is_cooperative ? count * GridThreads::get_memory_size(layout.block_count) : 0;
    const auto grid_memory = allocate_scratch<double>(grid_memory_size);
    if (is_cooperative)
      check_cuda(cudaMemsetAsync(grid_memory.get(), 0, grid_memory_size * 8, get_stream()));
    launch_grid(
        {count * layout.block_count, layout.thread_count, is_shared ? stride : 0, is_cooperative},
        szmod_run_block_groups<Kernel>, kernel, layout.block_count,
        GroupMemory{is_shared ? nullptr : workspaces.get(), stride, grid_memory.get()});
  }

  // The function's last parameter is the index of the launch's first block.
  template <class Function, class Kernel, class... Arguments>
  void launch_grid(Grid grid, Function function, const Kernel& kernel,
                   Arguments... arguments) const {
    static_assert(sizeof(Kernel) <= 4000, "CUDA passes at most 4 KB to a kernel");
    constexpr int64_t kMaxBlocks = int64_t(1) << 30;
    cudaLaunchAttribute cooperative{};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
    for (int64_t first_block = 0; first_block < grid.block_count; first_block += kMaxBlocks) {
      cudaLaunchConfig_t config{};
      config.gridDim = dim3(unsigned(min(grid.block_count - first_block, kMaxBlocks)));
      config.blockDim = dim3(unsigned(grid.block_size));
      config.dynamicSmemBytes = grid.shared_bytes;
      config.stream = get_stream();
      config.attrs = &cooperative;
      config.numAttrs = grid.is_cooperative;
      check_cuda(cudaLaunchKernelEx(&config, function, kernel, arguments..., first_block));
    }
  }

  static void check_cuda(cudaError_t error) {
    if (error == cudaSuccess) return;
    // szmod links its own CUDA runtime, which may need a newer driver than torch's does.
    throw std::runtime_error("CUDA launch failed in szmod, which was built with CUDA " +
                             std::to_string(CUDART_VERSION / 1000) + "." +
                             std::to_string(CUDART_VERSION % 1000 / 10) + ": " +
                             cudaGetErrorString(error));
  }
};

}  // namespace szmod
