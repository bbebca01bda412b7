// Chooses how many GPU threads run each instance of a kernel.
#pragma once

#include "cuda/threads.h"
#include "szmod/group.h"

namespace szmod {

// The kernels' launch bounds let a multiprocessor hold this many threads, with 128 registers each.
constexpr int kResidentThreads = 512;

struct Layout {
  int thread_count;     // in a block, or below a warp's size in a group of lanes
  int block_count = 1;  // more than one need a cooperative launch
};

inline Layout choose_layout(int64_t instance_count, const Workload& workload,
                            int multiprocessor_count) {
  // One block does fewer operations than this in the time of a barrier between blocks.
  constexpr int64_t kMinGridPhaseCost = 1 << 15;
  // Below a warp, more items for each thread would make its accesses less coalesced.
  constexpr int64_t kMaxItemsPerLane = 4;
  const int64_t width = max<int64_t>(workload.width, 1);
  const int64_t available_threads =
      max<int64_t>(int64_t(multiprocessor_count) * kResidentThreads / instance_count, 1);
  const int64_t block_count =
      min(available_threads / kMaxBlockSize, ceil_div(width, kMaxBlockSize));
  if (block_count > 1 && workload.phase_cost >= kMinGridPhaseCost)
    return {kMaxBlockSize, int(block_count)};
  const int min_log2_count = min(ceil_log2(ceil_div(width, kMaxItemsPerLane)), kLog2WarpSize);
  const int log2_count = clamp(floor_log2(available_threads), min_log2_count, ceil_log2(width));
  return {1 << min(log2_count, floor_log2(kMaxBlockSize))};
}

}  // namespace szmod
