// Macros and scalar functions that compile for both the host and a GPU.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define SZMOD_PRAGMA(text) _Pragma(#text)
#if defined(__CUDACC__)
#define SZMOD_INLINE __host__ __device__ __forceinline__
#define SZMOD_KERNEL __device__ __forceinline__
#define SZMOD_OUTLINED __device__ __noinline__
#define SZMOD_UNROLL _Pragma("unroll")
#define SZMOD_UNROLL_BY(count) SZMOD_PRAGMA(unroll count)
#define SZMOD_UNROLL_ON_CPU SZMOD_NO_UNROLL
#else
#define SZMOD_INLINE inline __attribute__((always_inline))
#define SZMOD_KERNEL inline
#define SZMOD_OUTLINED inline __attribute__((noinline, noclone))
#define SZMOD_UNROLL SZMOD_UNROLL_BY(32)
#define SZMOD_UNROLL_BY(count) SZMOD_PRAGMA(GCC unroll count)
#define SZMOD_UNROLL_ON_CPU SZMOD_UNROLL
#endif
#define SZMOD_NO_UNROLL SZMOD_UNROLL_BY(1)

namespace szmod {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

#if defined(__CUDACC__) || defined(SZMOD_EMULATED_CUDA)
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct Vec {
  T items[N];
  SZMOD_INLINE T& operator[](int i) { return items[i]; }
  SZMOD_INLINE const T& operator[](int i) const { return items[i]; }
};

// Unlike fmin and fmax, these compile to one vector instruction.
template <class T>
SZMOD_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SZMOD_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

// Propagates NaN.
template <class T>
SZMOD_INLINE T clamp(T value, T low, T high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    // Two instructions instead of four, which matters in kernels on 16-bit types.
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
  }
#endif
  return min(max(value, low), high);
}

// On a GPU, a quotient of floats has an error of up to 2 ULP.
template <class T>
SZMOD_INLINE T divide_approximately(T dividend, T divisor) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<T, float>) return __fdividef(dividend, divisor);
#endif
  return dividend / divisor;
}

template <class T>
SZMOD_INLINE bool is_finite(T value) {
  return std::fabs(value) < T(INFINITY);
}

// NaN counts as infinite, so that a maximum cannot drop it.
template <class T>
SZMOD_INLINE T abs_or_infinity(T value) {
  return min(T(INFINITY), std::fabs(value));
}

SZMOD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `value` must be positive.
SZMOD_INLINE int floor_log2(int64_t value) {
#if defined(__CUDA_ARCH__)
  return 63 - __clzll(value);
#else
  return 63 - __builtin_clzll(value);
#endif
}

SZMOD_INLINE int ceil_log2(int64_t value) { return value > 1 ? floor_log2(value - 1) + 1 : 0; }

// The low bits of the result are zero only if they are zero in every address.
template <class... Pointees>
SZMOD_INLINE uintptr_t merge_addresses(const Pointees*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...);
}

template <class To, class From>
SZMOD_INLINE To bit_cast(From source) {
  To result;
  memcpy(&result, &source, sizeof result);
  return result;
}

}  // namespace szmod
