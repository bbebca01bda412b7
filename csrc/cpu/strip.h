// A strip on the CPU: consecutive elements of a tile, which a kernel accesses in place.
//
// cuda/strip.h has the same interface, and keeps the elements in registers. A fragment is what
// `load`, `make_output` and `make_buffer` return; `for_each` gives the indices into it.
#pragma once

#include "cpu/group.h"
#include "szmod/settings.h"

namespace szmod {

struct Strip {
  int offset, size;  // in the tile

  // Pointers are to the start of the tile.
  template <class T>
  SZMOD_INLINE T* load(T* tile) const {
    return tile + offset;
  }

  template <class T>
  SZMOD_INLINE T* make_output(T* tile) const {
    return tile + offset;
  }

  // Completes the writes to a fragment from `load` or `make_output`.
  template <class T>
  SZMOD_INLINE void store(T*, const T*) const {}

  template <class T>
  struct alignas(64) Buffer : Vec<T, kTileSize> {
    Buffer() {}  // leaves the items uninitialized
  };

  template <class T>
  SZMOD_INLINE Buffer<T> make_buffer() const {
    return {};
  }

  // Calls body(index in a fragment, index in the tile).
  template <class Body>
  SZMOD_INLINE void for_each(Body body) const {
    CpuGroup::each(size, [&, first = offset](int64_t i) { body(int(i), first + int(i)); });
  }

  // Calls body(index in a fragment, row, column), for a tile that is seen as rows of Width.
  template <int Width, class Body>
  __attribute__((flatten)) SZMOD_INLINE void for_each_in_rows(Body body) const {
    for (int row = 0; row * Width < size; ++row) {
      const int width = min(size - row * Width, Width), tile_row = offset / Width + row;
      SZMOD_INDEPENDENT
      for (int column = 0; column < width; ++column) body(row * Width + column, tile_row, column);
    }
  }

  // The K sums of terms(index in a fragment), which must be zero where the fragments are.
  template <class T, int K, class Terms>
  SZMOD_INLINE Vec<double, K> sum(Terms terms) const {
    return CpuGroup::sum<T, K>(size, terms);
  }
};

// Calls body(strip) for the strips of a tile of `size` elements. `Elements` are the types of the
// arrays that the body accesses, and `addresses` is merge_addresses of them all.
template <class... Elements, class Body>
SZMOD_INLINE void for_each_strip(const CpuGroup&, int size, uintptr_t /*addresses*/,
                                 int cpu_strip_size, Body body) {
  for (int offset = 0; offset < size; offset += cpu_strip_size) {
    body(Strip{offset, min(size - offset, cpu_strip_size)});
  }
}

}  // namespace szmod
