// Randomness as a pure function of (seed, stream, step, subsequence, index), equal on every device.
#pragma once

#include "szmod/portable.h"

namespace szmod {

using Words = Vec<uint32_t, 4>;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
SZMOD_INLINE Words philox(Words counter, uint64_t key) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  SZMOD_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t(0xD2511F53u) * counter[0];
    const uint64_t b = uint64_t(0xCD9E8D57u) * counter[2];
    counter = {uint32_t(b >> 32) ^ counter[1] ^ key0, uint32_t(b),
               uint32_t(a >> 32) ^ counter[3] ^ key1, uint32_t(a)};
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return counter;
}

enum class Stream : uint32_t { kRows, kSigns, kRounding, kShuffle };

struct RngKey {
  uint64_t seed;
  int64_t step;

  SZMOD_INLINE Words generate_words(Stream stream, uint32_t subsequence, uint32_t index) const {
    return philox(
        {index, subsequence, uint32_t(step), uint32_t(step >> 32) | uint32_t(stream) << 24}, seed);
  }
};

// A 32-bit hash, for kernels in which Philox would dominate the cost.
SZMOD_INLINE uint32_t hash_counter(uint32_t value) {
  value = (value ^ value >> 16) * 0x85EBCA6Bu;
  value = (value ^ value >> 13) * 0xC2B2AE35u;
  return value ^ value >> 16;
}

// Entries 4 * counter to 4 * counter + 3 of the data row indices that one step uses.
SZMOD_INLINE Words sample_four_rows(RngKey rng_key, int64_t counter, uint32_t population_size) {
  Words row_indices = rng_key.generate_words(Stream::kRows, 0, uint32_t(counter));
  SZMOD_UNROLL
  for (int i = 0; i < 4; ++i)
    row_indices[i] = uint32_t(uint64_t(row_indices[i]) * population_size >> 32);
  return row_indices;
}

// Entry `position` of a random permutation of [0, size), which is never stored: a Feistel network
// permutes the next power of four, and is applied again until the result is below `size`.
SZMOD_INLINE int64_t permute_index(RngKey rng_key, int64_t position, int64_t size) {
  int half_bits = 2;
  while (int64_t(1) << 2 * half_bits < size) ++half_bits;
  const uint32_t mask = (uint32_t(1) << half_bits) - 1;
  do {
    uint32_t left = uint32_t(position >> half_bits), right = uint32_t(position) & mask;
    for (uint32_t round = 0; round < 6; ++round) {
      const uint32_t mixed =
          left ^ (rng_key.generate_words(Stream::kShuffle, round, right)[0] & mask);
      left = right;
      right = mixed;
    }
    position = int64_t(left) << half_bits | right;
  } while (position >= size);
  return position;
}

}  // namespace szmod
