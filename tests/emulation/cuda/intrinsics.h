// Replaces csrc/cuda/intrinsics.h.
#pragma once

#include <cuda_runtime.h>

#include "szmod/portable.h"

namespace szmod {

template <class T>
T& get_shared() {
  static char key;
  auto& objects = emulation::current_block->static_shared;
  return *reinterpret_cast<T*>(
      objects.try_emplace(&key, sizeof(T), emulation::kPoison).first->second.data());
}

inline char* get_dynamic_shared() { return emulation::current_block->dynamic_shared.data(); }

inline Vec<uint32_t, 4> load_16_bytes(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) abort();
  Vec<uint32_t, 4> words;
  memcpy(&words, address, 16);
  return words;
}

inline void store_16_bytes(void* address, Vec<uint32_t, 4> words) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) abort();
  memcpy(address, &words, 16);
}

inline void arrive_and_wait(uint32_t* counter, uint32_t target) {
  ++*counter;
  emulation::get_current_fiber().is_released = [=] { return int32_t(*counter - target) >= 0; };
  emulation::suspend(emulation::State::kAtGridBarrier);
}

}  // namespace szmod
