// Shared memory, 16-byte accesses and a barrier between blocks. The emulation replaces this file.
#pragma once

#include <cuda_runtime.h>

#include "szmod/portable.h"

namespace szmod {

// The block's one object of type T.
template <class T>
SZMOD_KERNEL T& get_shared() {
  __shared__ T object;
  return object;
}

SZMOD_KERNEL char* get_dynamic_shared() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// The addresses must be aligned. A plain assignment may be split into narrower instructions.
SZMOD_KERNEL Vec<uint32_t, 4> load_16_bytes(const void* address) {
  return bit_cast<Vec<uint32_t, 4>>(*static_cast<const uint4*>(address));
}

SZMOD_KERNEL void store_16_bytes(void* address, Vec<uint32_t, 4> words) {
  __stwb(static_cast<uint4*>(address), bit_cast<uint4>(words));
}

// Adds one to the counter, then waits until it reaches `target`, modulo 2^32.
SZMOD_KERNEL void arrive_and_wait(uint32_t* counter, uint32_t target) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  uint32_t value;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } while (int32_t(value - target) < 0);
}

}  // namespace szmod
