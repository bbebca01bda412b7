// How work is divided: a tile of one of many tensors to each block, or an item to each thread.
//
// A block is a group (szmod/group.h) that is one CPU thread or one CUDA block. Memory-bound kernels
// access a tile in strips (cpu/strip.h, cuda/strip.h).
#pragma once

#include "szmod/group.h"
#include "szmod/settings.h"
#include "szmod/storage.h"

namespace szmod {

// One tensor of variables.
struct Segment {
  void* x;
  const void *low, *high;  // null for scalar bounds
  void* auxiliary;         // Adam's moments, the unperturbed values, or null
  int64_t size;
  int64_t first_column, first_tile;  // counted over all tensors
  int first_block;                   // counted over one launch
  Settings settings;
};

// The bounds of a tile. `load` gives those of a strip, which are indexed as its fragments are.
template <class S>
struct ScalarBox {
  Interval<Real<S>> interval;

  SZMOD_INLINE static ScalarBox make(const Segment& segment, int64_t) {
    return {{Real<S>(segment.settings.low), Real<S>(segment.settings.high)}};
  }

  SZMOD_INLINE Interval<Real<S>> operator[](int64_t) const { return interval; }
  SZMOD_INLINE static uintptr_t get_addresses() { return 0; }

  template <class Strip>
  SZMOD_KERNEL ScalarBox load(const Strip&) const {
    return *this;
  }
};

template <class S, class Values = const S*>
struct ArrayBox {
  Values low, high;

  SZMOD_INLINE static ArrayBox make(const Segment& segment, int64_t offset) {
    return {static_cast<const S*>(segment.low) + offset,
            static_cast<const S*>(segment.high) + offset};
  }

  SZMOD_INLINE Interval<Real<S>> operator[](int64_t i) const {
    return {widen(low[i]), widen(high[i])};
  }
  SZMOD_INLINE uintptr_t get_addresses() const { return merge_addresses(low, high); }

  template <class Strip>
  SZMOD_KERNEL auto load(const Strip& strip) const {
    return ArrayBox<S, decltype(strip.load(low))>{strip.load(low), strip.load(high)};
  }
};

struct Tile {
  const Segment& segment;
  int64_t index, offset, column;
  int size;
};

// Tensors whose elements are of type S. Body has `Shared`, memory for the block, and
// operator()(block, shared, tile, x, box).
template <class Body, class S, class Box>
struct TileKernel {
  static constexpr int kCapacity = 28;  // CUDA passes at most 4 KB to a kernel
  using Shared = typename Body::Shared;

  Body body;
  int segment_count;
  Segment segments[kCapacity];

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared& shared, int64_t block_index) const {
    int segment_index = 0;
    SZMOD_UNROLL
    for (int distance = 16; distance > 0; distance /= 2) {
      if (segment_index + distance < segment_count &&
          segments[segment_index + distance].first_block <= int(block_index))
        segment_index += distance;
    }
    const Segment& segment = segments[segment_index];
    const int64_t tile_index = block_index - segment.first_block, offset = tile_index * kTileSize;
    const Tile tile{segment, segment.first_tile + tile_index, offset, segment.first_column + offset,
                    int(min(segment.size - offset, int64_t(kTileSize)))};
    body(block, shared, tile, static_cast<S*>(segment.x) + offset, Box::make(segment, offset));
  }
};

// Gives each item to one thread.
template <class Body>
struct ItemKernel {
  static constexpr int64_t kItemsPerBlock = 128;
  using Shared = EmptyShared;
  Body body;
  int64_t count;

  template <class Block>
  SZMOD_KERNEL void operator()(const Block& block, Shared&, int64_t block_index) const {
    const int64_t first = block_index * kItemsPerBlock;
    block.each(min(count - first, int64_t(kItemsPerBlock)), [&](int64_t i) { body(first + i); });
  }
};

}  // namespace szmod
