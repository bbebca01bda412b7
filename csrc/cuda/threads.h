// The three sets of GPU threads that can form a group: their ranks, barriers and reductions.
//
// `all_reduce` merges the threads' values in a fixed order, and gives every thread the result.
#pragma once

#include "cuda/intrinsics.h"

namespace szmod {

constexpr int kLog2WarpSize = 5, kWarpSize = 1 << kLog2WarpSize, kMaxBlockSize = 256;
constexpr uint32_t kAllLanes = 0xffffffffu;

// Adjacent lanes of one warp; from one to all of them.
class LaneThreads {
 public:
  SZMOD_KERNEL explicit LaneThreads(int log2_size)
      : log2_size_(log2_size),
        mask_(kAllLanes >> (kWarpSize - get_size()) << (threadIdx.x % kWarpSize - get_rank())) {}

  SZMOD_KERNEL int get_log2_size() const { return log2_size_; }
  SZMOD_KERNEL int get_size() const { return 1 << log2_size_; }
  SZMOD_KERNEL int get_rank() const { return threadIdx.x & (get_size() - 1); }
  SZMOD_KERNEL void sync() const { __syncwarp(mask_); }

  template <class T, int K, class Merge>
  SZMOD_KERNEL Vec<T, K> all_reduce(Vec<T, K> values, Merge merge) const {
    SZMOD_NO_UNROLL
    for (int distance = get_size() / 2; distance > 0; distance /= 2) {
      SZMOD_UNROLL
      for (int k = 0; k < K; ++k) {
        values[k] = merge(values[k], __shfl_xor_sync(mask_, values[k], distance));
      }
    }
    sync();
    return values;
  }

 private:
  int log2_size_;
  uint32_t mask_;
};

// One block of full warps.
class BlockThreads {
 public:
  SZMOD_KERNEL static int get_size() { return blockDim.x; }
  SZMOD_KERNEL static int get_rank() { return threadIdx.x; }
  SZMOD_KERNEL static void sync() { __syncthreads(); }

  template <class T, int K, class Merge>
  SZMOD_KERNEL static Vec<double, K> all_reduce(const Vec<T, K>& values, Merge merge) {
    return reduce_chunks(values, merge, [](auto) {});
  }

 protected:
  // A reduction takes one value for each lane at a time.
  struct Reduction {
    double warp_totals[kMaxBlockSize / kWarpSize][kWarpSize], totals[kWarpSize];
  };

  // merge_blocks(integral_constant<Count>) may replace the block's values in `warp_totals`.
  template <class T, int K, class Merge, class MergeBlocks>
  SZMOD_KERNEL static Vec<double, K> reduce_chunks(const Vec<T, K>& values, Merge merge,
                                                   MergeBlocks merge_blocks) {
    constexpr int kCount = K > 16 ? 32 : K > 8 ? 16 : K > 4 ? 8 : K > 2 ? 4 : K;
    constexpr int kLanesPerValue = kWarpSize / kCount;
    Reduction& shared = get_shared<Reduction>();
    const int lane = threadIdx.x % kWarpSize;
    Vec<double, K> result;
    SZMOD_UNROLL
    for (int first = 0; first < K; first += kCount) {
      Vec<T, kCount> chunk;
      SZMOD_UNROLL
      for (int k = 0; k < kCount; ++k) chunk[k] = first + k < K ? values[first + k] : T(0);
      const T merged = reduce_scatter<kWarpSize / 2>(chunk, merge);
      if (lane % kLanesPerValue == 0) {
        shared.warp_totals[threadIdx.x / kWarpSize][lane / kLanesPerValue] = merged;
      }
      __syncthreads();
      merge_blocks(std::integral_constant<int, kCount>{});
      if (threadIdx.x < kCount) shared.totals[threadIdx.x] = merge_warps(merge);
      __syncthreads();
      SZMOD_UNROLL
      for (int k = 0; k < kCount; ++k) {
        if (first + k < K) result[first + k] = shared.totals[k];
      }
    }
    return result;
  }

  // The block's result for the value at index threadIdx.x.
  template <class Merge>
  SZMOD_KERNEL static double merge_warps(Merge merge) {
    const Reduction& shared = get_shared<Reduction>();
    double total = shared.warp_totals[0][threadIdx.x];
    SZMOD_UNROLL
    for (unsigned warp = 1; warp < kMaxBlockSize / kWarpSize; ++warp) {
      if (warp < blockDim.x / kWarpSize)
        total = merge(total, shared.warp_totals[warp][threadIdx.x]);
    }
    return total;
  }

 private:
  // Lane i gets the warp's result for value i * Count / 32. Each exchange halves the values that a
  // lane keeps, so this takes about Count shuffles, and not 5 Count.
  template <int Distance, class T, int Count, class Merge>
  SZMOD_KERNEL static T reduce_scatter(const Vec<T, Count>& values, Merge merge) {
    if constexpr (Distance == 0) {
      return values[0];
    } else {
      constexpr int kHalf = Count / 2;
      const bool keeps_upper = threadIdx.x & Distance;
      Vec<T, Count - kHalf> kept;
      SZMOD_UNROLL
      for (int k = 0; k < Count - kHalf; ++k) {
        const T lower = values[k], upper = values[kHalf + k];
        kept[k] = merge(keeps_upper ? upper : lower,
                        __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, Distance));
      }
      return reduce_scatter<Distance / 2>(kept, merge);
    }
  }
};

// Consecutive blocks of a cooperative launch, which are all resident at once.
class GridThreads : BlockThreads {
 public:
  // Global memory: a barrier's counter on a cache line of its own, and two values for each lane of
  // each block. The counter starts at zero.
  static constexpr int kCounterSize = 16;
  SZMOD_INLINE static int64_t get_memory_size(int block_count) {
    return kCounterSize + 2 * block_count * kWarpSize;
  }

  SZMOD_KERNEL GridThreads(int block_count, double* memory)
      : block_count_(block_count), block_rank_(blockIdx.x % block_count), memory_(memory) {
    if (threadIdx.x == 0) get_shared<Barrier>().completed_count = 0;
  }

  SZMOD_KERNEL int get_size() const { return block_count_ * blockDim.x; }

  // Consecutive warps are in different blocks, so a short loop also uses many multiprocessors.
  SZMOD_KERNEL int get_rank() const {
    return (threadIdx.x / kWarpSize * block_count_ + block_rank_) * kWarpSize +
           threadIdx.x % kWarpSize;
  }

  SZMOD_KERNEL void sync() const {
    __syncthreads();
    if (block_count_ == 1) return;
    if (threadIdx.x == 0) {
      const uint32_t target = ++get_shared<Barrier>().completed_count * block_count_;
      arrive_and_wait(reinterpret_cast<uint32_t*>(memory_), target);
    }
    __syncthreads();
  }

  // Every block merges the partial results of all blocks, so one barrier is enough.
  template <class T, int K, class Merge>
  SZMOD_KERNEL Vec<double, K> all_reduce(const Vec<T, K>& values, Merge merge) const {
    return reduce_chunks(values, merge, [&](auto count) {
      if (block_count_ == 1) return;
      constexpr int kCount = decltype(count)::value;
      // Two buffers alternate, as a block may be one reduction ahead of another.
      const int parity = get_shared<Barrier>().completed_count % 2;
      double* partial_results = memory_ + kCounterSize + parity * block_count_ * kWarpSize;
      if (threadIdx.x < kCount)
        partial_results[block_rank_ * kCount + threadIdx.x] = merge_warps(merge);
      sync();
      double total = Merge::kIdentity;
      SZMOD_UNROLL_BY(4)
      for (int i = threadIdx.x; i < block_count_ * kCount; i += blockDim.x) {
        total = merge(total, partial_results[i]);
      }
      SZMOD_UNROLL
      for (int distance = kWarpSize / 2; distance >= kCount; distance /= 2) {
        total = merge(total, __shfl_xor_sync(kAllLanes, total, distance));
      }
      const int lane = threadIdx.x % kWarpSize;
      if (lane < kCount) get_shared<Reduction>().warp_totals[threadIdx.x / kWarpSize][lane] = total;
      __syncthreads();
    });
  }

 private:
  struct Barrier {
    uint32_t completed_count;
  };

  int block_count_, block_rank_;
  double* memory_;
};

}  // namespace szmod
