// Packs: the SIMD type of generated objectives, with one lane for each probe.
//
// On the CPU a pack is N vectors. On a GPU it is one scalar, as threads serve as the lanes.
// Comparisons give packs of integers that serve only as masks.
#pragma once

#include "szmod/portable.h"

namespace szmod::packs {

#if defined(__CUDACC__) || defined(SZMOD_EMULATED_CUDA)
template <class T>
struct VectorTraits {
  using Vector = T;
  static constexpr int kMaxVectors = 1;
  SZMOD_INLINE static T get(T vector, int) { return vector; }
  SZMOD_INLINE static void set(T& vector, int, T value) { vector = value; }
};
#else
template <class T>
struct VectorTraits {
  typedef T Vector __attribute__((vector_size(kVectorBytes)));
  static constexpr int kMaxVectors = 4;
  SZMOD_INLINE static T get(const Vector& vector, int lane) { return vector[lane]; }
  SZMOD_INLINE static void set(Vector& vector, int lane, T value) { vector[lane] = value; }
};
#endif

#define SZMOD_FOR_EACH_VECTOR(P) \
  SZMOD_UNROLL                   \
  for (int v = 0; v < P::kVectors; ++v)
#define SZMOD_FOR_EACH_LANE(P) \
  SZMOD_UNROLL                 \
  for (int lane = 0; lane < P::kLanes; ++lane)

template <class T, int N>
struct Pack {
  using Vector = typename VectorTraits<T>::Vector;
  using Integer = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  using IntegerPack = Pack<Integer, N>;
  static constexpr int kVectors =
      N < VectorTraits<T>::kMaxVectors ? N : VectorTraits<T>::kMaxVectors;
  static constexpr int kLanes = sizeof(Vector) / sizeof(T), kWidth = kVectors * kLanes;

  Vector vectors[kVectors];

  Pack() = default;

  // GCC would copy the array through memory in 16-byte pieces, and the next full load would stall.
  SZMOD_INLINE Pack(const Pack& other) { *this = other; }
  SZMOD_INLINE Pack& operator=(const Pack& other) {
    SZMOD_FOR_EACH_VECTOR(Pack) vectors[v] = other.vectors[v];
    return *this;
  }

  SZMOD_INLINE explicit Pack(T value) { SZMOD_FOR_EACH_VECTOR(Pack) vectors[v] = value - Vector{}; }

  // The pack whose lane i is get_lane(i).
  template <class GetLane>
  SZMOD_INLINE static Pack generate(GetLane get_lane) {
    Pack pack;
    SZMOD_FOR_EACH_VECTOR(Pack) {
      Vector vector{};
      SZMOD_FOR_EACH_LANE(Pack) VectorTraits<T>::set(vector, lane, T(get_lane(v * kLanes + lane)));
      pack.vectors[v] = vector;
    }
    return pack;
  }

  SZMOD_INLINE static Pack make_ramp(T stride) {
    return generate([=](int lane) { return stride * lane; });
  }

  SZMOD_INLINE static Pack load(const T* source) {
    Pack pack;
    SZMOD_FOR_EACH_VECTOR(Pack) memcpy(&pack.vectors[v], source + v * kLanes, sizeof(Vector));
    return pack;
  }

  // Only the first `count` lanes are read, and the others are zero.
  SZMOD_INLINE static Pack load(const T* source, int64_t stride, int64_t count) {
    if (stride == 1 && count >= kWidth) return load(source);
    T lanes[kWidth];
    for (int i = 0; i < kWidth; ++i) lanes[i] = i < count ? source[i * stride] : T(0);
    return load(lanes);
  }

  // Out-of-range indices belong to masked lanes, and are clamped.
  SZMOD_INLINE static Pack gather(const T* source, int64_t size, IntegerPack indices) {
    Integer clamped[kWidth];
    T lanes[kWidth];
    minimum(maximum(indices, IntegerPack(0)), IntegerPack(Integer(size - 1))).store(clamped);
    SZMOD_NO_UNROLL
    for (int i = 0; i < kWidth; ++i) lanes[i] = source[clamped[i]];
    return load(lanes);
  }

  SZMOD_INLINE void store(T* destination) const {
    SZMOD_FOR_EACH_VECTOR(Pack) memcpy(destination + v * kLanes, &vectors[v], sizeof(Vector));
  }

  SZMOD_INLINE void store(T* destination, int64_t stride, int64_t count) const {
    if (stride == 1 && count >= kWidth) return store(destination);
    T lanes[kWidth];
    store(lanes);
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) destination[i * stride] = lanes[i];
    }
  }

  SZMOD_INLINE T operator[](int lane) const {
    return VectorTraits<T>::get(vectors[lane / kLanes], lane % kLanes);
  }

  template <class Other>
  SZMOD_INLINE static Pack convert(Pack<Other, N> other) {
    Pack pack;
    SZMOD_FOR_EACH_VECTOR(Pack) {
      if constexpr (kLanes == 1) {
        pack.vectors[v] = T(other.vectors[v]);
      } else {
#if !defined(__CUDACC__)
        pack.vectors[v] = __builtin_convertvector(other.vectors[v], Vector);
#endif
      }
    }
    return pack;
  }
};

// Defines a function of packs by what it does to their vectors a.vectors[v], ...
#define SZMOD_PACK_FUNCTION(Result, signature, ...)             \
  template <class T, int N, class P = Pack<T, N>>               \
  SZMOD_INLINE Result signature {                               \
    Result result;                                              \
    SZMOD_FOR_EACH_VECTOR(P) result.vectors[v] = (__VA_ARGS__); \
    return result;                                              \
  }
#define SZMOD_PACK_OPERATOR(Result, op) \
  SZMOD_PACK_FUNCTION(Result, operator op(Pack<T, N> a, Pack<T, N> b), a.vectors[v] op b.vectors[v])

SZMOD_PACK_OPERATOR(P, +)
SZMOD_PACK_OPERATOR(P, -)
SZMOD_PACK_OPERATOR(P, *)
SZMOD_PACK_OPERATOR(P, /)
SZMOD_PACK_OPERATOR(P, %)
SZMOD_PACK_OPERATOR(P, &)
SZMOD_PACK_OPERATOR(typename P::IntegerPack, <)
SZMOD_PACK_OPERATOR(typename P::IntegerPack, <=)
SZMOD_PACK_OPERATOR(typename P::IntegerPack, ==)
SZMOD_PACK_OPERATOR(typename P::IntegerPack, !=)
SZMOD_PACK_FUNCTION(P, operator-(Pack<T, N> a), -a.vectors[v])
SZMOD_PACK_FUNCTION(P, operator!(Pack<T, N> a), a.vectors[v] == 0)
SZMOD_PACK_FUNCTION(P, where(typename P::IntegerPack mask, Pack<T, N> a, Pack<T, N> b),
                    mask.vectors[v] ? a.vectors[v] : b.vectors[v])

// Like torch's, these two propagate NaN.
SZMOD_PACK_FUNCTION(P, maximum(Pack<T, N> a, Pack<T, N> b),
                    (a.vectors[v] < b.vectors[v]) | (b.vectors[v] != b.vectors[v]) ? b.vectors[v]
                                                                                   : a.vectors[v])
SZMOD_PACK_FUNCTION(P, minimum(Pack<T, N> a, Pack<T, N> b),
                    (b.vectors[v] < a.vectors[v]) | (b.vectors[v] != b.vectors[v]) ? b.vectors[v]
                                                                                   : a.vectors[v])

template <class T, int N, class IntegerPack = typename Pack<T, N>::IntegerPack>
SZMOD_INLINE IntegerPack clamp_to_index(Pack<T, N> value, int64_t extent) {
  return minimum(maximum(IntegerPack::convert(value), IntegerPack(0)), IntegerPack(extent - 1));
}

// Rounds `pointer` up to a multiple of 64 bytes.
template <class T>
SZMOD_INLINE T* align_to_cache_line(T* pointer) {
  return pointer + (-reinterpret_cast<uintptr_t>(pointer) % 64) / sizeof(T);
}

template <class T, int N>
SZMOD_INLINE bool any(Pack<T, N> mask) {
  T bits = 0;
  for (int lane = 0; lane < mask.kWidth; ++lane) bits |= mask[lane];
  return bits != 0;
}

// On a GPU, merges the packs of a group of threads, and gives every thread the result.
template <class Lanes, class T, class Merge>
SZMOD_KERNEL Pack<T, 1> reduce_lanes(const Lanes& lanes, Pack<T, 1> pack, Merge merge) {
  using P = Pack<T, 1>;
  return P(lanes.all_reduce(Vec<T, 1>{pack[0]}, [&](T a, T b) { return merge(P(a), P(b))[0]; })[0]);
}

// Merges the lanes, and gives every lane the result.
template <class T, int N, class Merge>
SZMOD_INLINE Pack<T, N> reduce_horizontal(Pack<T, N> pack, Merge merge) {
  using SingleVector = Pack<T, 1>;
  SingleVector merged;
  merged.vectors[0] = pack.vectors[0];
  SZMOD_UNROLL
  for (int v = 1; v < pack.kVectors; ++v) {
    SingleVector next;
    next.vectors[0] = pack.vectors[v];
    merged = merge(merged, next);
  }
  SZMOD_UNROLL
  for (int distance = SingleVector::kLanes / 2; distance > 0; distance /= 2) {
    merged =
        merge(merged, SingleVector::generate([=](int lane) { return merged[lane ^ distance]; }));
  }
  return Pack<T, N>(merged[0]);
}

}  // namespace szmod::packs
