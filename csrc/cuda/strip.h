// A strip on a GPU: consecutive elements of a tile, which a block holds in registers.
// cpu/strip.h describes the interface.
#pragma once

#include "cuda/group.h"
#include "szmod/settings.h"

namespace szmod {

constexpr int kAccessBytes = 16;

// Each thread holds `Count` vectors of `Width` adjacent elements. A strip of vectors is full and
// aligned. A strip of single elements may be neither, and holds zeros past its end.
template <int Width, int Count>
struct Strip {
  static constexpr int kCapacity = kTileWidth * Width * Count;

  template <class T>
  using Fragment = Vec<std::remove_const_t<T>, Width * Count>;

  int offset, size;

  template <class T>
  SZMOD_KERNEL Fragment<T> load(T* tile) const {
    constexpr int kSize = get_access_size<T>();
    Fragment<T> fragment;
    SZMOD_UNROLL
    for (int element = 0; element < Width * Count; element += kSize) {
      const int index = get_index(element);
      Vec<std::remove_const_t<T>, kSize> items{};
      if constexpr (Width > 1) {
        items = bit_cast<decltype(items)>(load_16_bytes(tile + index));
      } else if (index < offset + size) {
        items[0] = tile[index];
      }
      SZMOD_UNROLL
      for (int k = 0; k < kSize; ++k) fragment[element + k] = items[k];
    }
    return fragment;
  }

  template <class T>
  SZMOD_KERNEL void store(T* tile, const Fragment<T>& fragment) const {
    constexpr int kSize = get_access_size<T>();
    SZMOD_UNROLL
    for (int element = 0; element < Width * Count; element += kSize) {
      const int index = get_index(element);
      Vec<T, kSize> items;
      SZMOD_UNROLL
      for (int k = 0; k < kSize; ++k) items[k] = fragment[element + k];
      if constexpr (Width > 1) {
        store_16_bytes(tile + index, bit_cast<Vec<uint32_t, 4>>(items));
      } else if (index < offset + size) {
        tile[index] = items[0];
      }
    }
  }

  template <class T>
  SZMOD_KERNEL Fragment<T> make_output(T*) const {
    return {};
  }

  template <class T>
  SZMOD_KERNEL Fragment<T> make_buffer() const {
    return {};
  }

  template <class Body>
  SZMOD_KERNEL void for_each(Body body) const {
    SZMOD_UNROLL
    for (int element = 0; element < Width * Count; ++element) body(element, get_index(element));
  }

  template <int RowWidth, class Body>
  SZMOD_KERNEL void for_each_in_rows(Body body) const {
    static_assert(kTileWidth % RowWidth == 0 && RowWidth % Width == 0);
    const int first_column = threadIdx.x % (RowWidth / Width) * Width;
    SZMOD_UNROLL
    for (int element = 0; element < Width * Count; ++element) {
      body(element, uint32_t(get_index(element - element % Width)) / RowWidth,
           first_column + element % Width);
    }
  }

  template <class T, int K, class Terms>
  SZMOD_KERNEL Vec<double, K> sum(Terms terms) const {
    Vec<T, K> totals{};
    for_each([&](int element, int) {
      const Vec<T, K> item = terms(element);
      SZMOD_UNROLL
      for (int k = 0; k < K; ++k) totals[k] += item[k];
    });
    return ThreadBlock::all_reduce(totals, Add{});
  }

 private:
  // Elements that one instruction loads or stores.
  template <class T>
  SZMOD_INLINE static constexpr int get_access_size() {
    static_assert(Width == 1 || Width * sizeof(T) % kAccessBytes == 0,
                  "T must be among the Elements of for_each_strip");
    return Width == 1 ? 1 : kAccessBytes / sizeof(T);
  }

  SZMOD_KERNEL int get_index(int element) const {
    return offset + (element / Width * kTileWidth + threadIdx.x) * Width + element % Width;
  }
};

// The block must have kTileWidth threads.
template <class... Elements, class Body>
SZMOD_KERNEL void for_each_strip(const ThreadBlock&, int size, uintptr_t addresses,
                                 int /*cpu_strip_size*/, Body body) {
  constexpr size_t kSizes = (sizeof(Elements) | ...), kSmallestSize = kSizes & -kSizes;
  using VectorStrip = Strip<kAccessBytes / kSmallestSize, 2>;
  using ScalarStrip = Strip<1, 4>;
  int offset = 0;
  if (addresses % kAccessBytes == 0) {
    SZMOD_NO_UNROLL
    for (; offset + VectorStrip::kCapacity <= size; offset += VectorStrip::kCapacity) {
      body(VectorStrip{offset, VectorStrip::kCapacity});
    }
  }
  SZMOD_NO_UNROLL
  for (; offset < size; offset += ScalarStrip::kCapacity) {
    body(ScalarStrip{offset, min(size - offset, int(ScalarStrip::kCapacity))});
  }
}

}  // namespace szmod
