// The lower half of a Gram matrix. The min-norm solver squares the condition number, so these sums
// are always in double.
#pragma once

#include "szmod/settings.h"

namespace szmod {

// One pass over the columns sums a square block of the matrix.
constexpr int kGramSide = 3, kGramBlockSize = kGramSide * kGramSide;

SZMOD_INLINE int64_t count_gram_blocks(int row_count) {
  const int64_t side = ceil_div(row_count, kGramSide);
  return side * (side + 1) / 2;
}

// Adds to the Gram matrix of `row_count` rows, whose entries are get_entry(row, i) for i < size.
template <class Group, class GetEntry>
SZMOD_KERNEL void add_gram(const Group& group, int row_count, int64_t size, double* gram,
                           GetEntry get_entry) {
  const int side = int(ceil_div(row_count, kGramSide));
  const int64_t block_count = count_gram_blocks(row_count);
  // Rows a and side - 1 - a of the triangle of blocks together fill one row of a rectangle.
  const auto get_corner = [=](int64_t block) {
    const int a = int(block) / (side + 1), b = int(block) % (side + 1);
    return Vec<int, 2>{kGramSide * (b <= a ? a : side - 1 - a),
                       kGramSide * (b <= a ? b : side - b)};
  };
  const auto multiply_entries = [=](Vec<int, 2> corner, int64_t i) {
    Vec<double, kGramBlockSize> terms;
    SZMOD_UNROLL
    for (int k = 0; k < kGramBlockSize; ++k) {
      terms[k] = get_entry(min(corner[0] + k / kGramSide, row_count - 1), i) *
                 get_entry(min(corner[1] + k % kGramSide, row_count - 1), i);
    }
    return terms;
  };
  const auto add_to_block = [=](Vec<int, 2> corner, const Vec<double, kGramBlockSize>& sums) {
    SZMOD_UNROLL
    for (int k = 0; k < kGramBlockSize; ++k) {
      const int64_t row = corner[0] + k / kGramSide, column = corner[1] + k % kGramSide;
      if (row < row_count && column <= row) gram[row * row_count + column] += sums[k];
    }
  };
  if constexpr (kOnGpu) {
    // With a block for every warp, the warps need no barrier between them.
    if (32 * block_count >= group.get_size()) {
      return group.template sum_rows<double, kGramBlockSize, 1>(
          {block_count, size, true},
          [&](int64_t block, int64_t i) { return multiply_entries(get_corner(block), i); },
          [&](int64_t block, const auto& sums) { add_to_block(get_corner(block), sums); });
    }
  }
  // Each row of a strip is read many times, so the strip should stay in the CPU's cache.
  const int64_t strip_size = kOnGpu ? size : row_count > 16 ? kTileSize / 4 : kTileSize;
  for (int64_t first = 0; first < size; first += strip_size) {
    for (int64_t block = 0; block < block_count; ++block) {
      const Vec<int, 2> corner = get_corner(block);
      const auto sums = group.template sum<double, kGramBlockSize>(
          min(size - first, strip_size),
          [=](int64_t i) { return multiply_entries(corner, first + i); });
      if (group.is_thread_zero()) add_to_block(corner, sums);
    }
  }
}

}  // namespace szmod
