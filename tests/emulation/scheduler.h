// Runs the threads of a CUDA launch on one CPU thread, with a fiber for each.
//
// Blocks, warps and lanes run in a shuffled order, each as far as its next barrier, so a missing
// barrier changes results. A barrier that only some threads reach fails the launch.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline dim3 threadIdx, blockIdx, blockDim;

namespace emulation {

constexpr unsigned kWarpSize = 32, kStackBytes = 1 << 17;
// Shared memory starts as NaN, so that an uninitialized read changes the results.
constexpr char kPoison = -1;

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kAtGridBarrier, kDone };

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  uint32_t mask;  // of a warp barrier
  int distance;   // of a shuffle
  double sent, received;
  std::function<bool()> is_released;  // from a grid barrier
};

struct Block {
  unsigned index;
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<char> dynamic_shared;
  std::map<const void*, std::vector<char>> static_shared;
};

inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline std::mt19937 order_generator;
inline Block* current_block;

inline Fiber& get_current_fiber() { return *current_block->fibers[threadIdx.x]; }

inline void suspend(State state) {
  Fiber& fiber = get_current_fiber();
  fiber.state = state;
  swapcontext(&fiber.context, &scheduler);
}

inline std::vector<unsigned> make_permutation(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), order_generator);
  return order;
}

inline void start_block(Block& block, unsigned index, size_t shared_bytes) {
  block.index = index;
  block.dynamic_shared = std::vector<char>(shared_bytes, kPoison);
  block.static_shared.clear();
  while (block.fibers.size() < blockDim.x) block.fibers.push_back(std::make_unique<Fiber>());
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = *block.fibers[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    fiber.state = State::kReady;
    makecontext(&fiber.context, +[] { kernel(), suspend(State::kDone); }, 0);
  }
}

inline bool is_block_in_state(const Block& block, State state) {
  return std::all_of(block.fibers.begin(), block.fibers.begin() + blockDim.x,
                     [&](const auto& fiber) { return fiber->state == state; });
}

// Releases every set of lanes that have all reached a barrier with their own mask.
inline void release_lanes(const std::unique_ptr<Fiber>* lanes) {
  for (unsigned first = 0; first < kWarpSize; ++first) {
    const uint32_t mask = lanes[first]->mask;
    if (lanes[first]->state != State::kAtWarpBarrier || (mask & -mask) != 1u << first) continue;
    uint32_t arrived_mask = 0;
    for (unsigned lane = first; lane < kWarpSize; ++lane) {
      arrived_mask |=
          uint32_t(lanes[lane]->state == State::kAtWarpBarrier && lanes[lane]->mask == mask)
          << lane;
    }
    for (unsigned lane = first; lane < kWarpSize && arrived_mask == mask; ++lane) {
      const unsigned source = lane ^ lanes[lane]->distance;
      if (!(mask >> lane & 1) || !(mask >> source & 1)) continue;
      lanes[lane]->received = lanes[source]->sent;
      lanes[lane]->state = State::kReady;
    }
  }
}

// True if any of its lanes could run.
inline bool advance_warp(Block& block, unsigned warp) {
  for (bool has_run = false;; has_run = true) {
    bool has_ready_lane = false;
    for (const unsigned lane : make_permutation(kWarpSize)) {
      threadIdx.x = warp * kWarpSize + lane;
      Fiber& fiber = get_current_fiber();
      if (fiber.state == State::kReady ||
          (fiber.state == State::kAtGridBarrier && fiber.is_released())) {
        has_ready_lane = true;
        swapcontext(&scheduler, &fiber.context);
      }
    }
    if (!has_ready_lane) return has_run;
    release_lanes(&block.fibers[warp * kWarpSize]);
  }
}

// Runs the block until it ends or waits for another. True if any of its threads could run.
inline bool advance_block(Block& block) {
  current_block = &block;
  blockIdx.x = block.index;
  for (bool has_run = false;;) {
    for (const unsigned warp : make_permutation(blockDim.x / kWarpSize))
      has_run |= advance_warp(block, warp);
    if (!is_block_in_state(block, State::kAtBlockBarrier)) return has_run;
    for (unsigned thread = 0; thread < blockDim.x; ++thread)
      block.fibers[thread]->state = State::kReady;
  }
}

// `resident_count` blocks exist at a time. False if they deadlock.
inline bool run_grid(unsigned block_count, unsigned resident_count, size_t shared_bytes) {
  static std::vector<Block> blocks;
  if (blocks.size() < resident_count) blocks.resize(resident_count);
  const std::vector<unsigned> order = make_permutation(block_count);
  for (unsigned first = 0; first < block_count; first += resident_count) {
    for (unsigned i = 0; i < resident_count; ++i)
      start_block(blocks[i], order[first + i], shared_bytes);
    for (bool has_run = true; has_run;) {
      has_run = false;
      for (const unsigned i : make_permutation(resident_count)) has_run |= advance_block(blocks[i]);
    }
    for (unsigned i = 0; i < resident_count; ++i) {
      if (!is_block_in_state(blocks[i], State::kDone)) return false;
    }
  }
  return true;
}

}  // namespace emulation
