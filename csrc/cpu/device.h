// Launches and scratch memory on the CPU.
#pragma once

#include <memory>

#include "cpu/group.h"
#include "cpu/strip.h"

namespace szmod {

class Device {
 public:
  static constexpr bool kUsesHostMemory = true;
  static constexpr int64_t kMaxSumBlocks = 64;

  explicit Device(int) {}

  template <class T>
  std::unique_ptr<T[]> allocate_scratch(int64_t count) const {
    return std::unique_ptr<T[]>(new T[count]);
  }

  // Calls kernel(block, shared, index) for each index below `count`. A call takes about `cost`
  // operations, and its loops have about `width` items.
  template <class Kernel>
  void launch(int64_t count, int64_t cost, const Kernel& kernel, int64_t /*width*/ = 0) const {
    parallel_for(count, cost, [&](int64_t begin, int64_t end) {
      alignas(64) typename Kernel::Shared shared;
      for (int64_t index = begin; index < end; ++index) kernel(CpuGroup{}, shared, index);
    });
  }

  // Calls kernel(group, shared, workspace, index) for each index below `count`. The group
  // suits what kernel.get_workload() returns.
  template <class Kernel>
  void launch_groups(int64_t count, const Kernel& kernel) const {
    const Workload workload = kernel.get_workload();
    struct alignas(64) CacheLine {
      char bytes[64];
    };
    const double cost = double(workload.phase_cost) * double(workload.phase_count);
    parallel_for(count, int64_t(clamp<double>(cost, 1, 2 * kMinThreadCost)),
                 [&](int64_t begin, int64_t end) {
                   if (begin == end) return;
                   alignas(64) typename Kernel::Shared shared;
                   const auto workspace =
                       allocate_scratch<CacheLine>(ceil_div(workload.workspace_bytes, 64));
                   for (int64_t index = begin; index < end; ++index)
                     kernel(CpuGroup{}, shared, workspace.get(), index);
                 });
  }
};

}  // namespace szmod
