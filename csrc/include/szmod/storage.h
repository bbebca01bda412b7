// The four types that variables are stored in, and rounding to them. All of it is branch-free.
#pragma once

#include "szmod/portable.h"

namespace szmod {

enum class Dtype { kFloat16, kBFloat16, kFloat32, kFloat64, kInt64, kOther };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which arithmetic on stored values of type S is done.
template <class S>
using Real = std::conditional_t<std::is_same_v<S, double>, double, float>;

SZMOD_INLINE double widen(double value) { return value; }
SZMOD_INLINE float widen(float value) { return value; }
SZMOD_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

SZMOD_INLINE float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  // After the shift, the bits are the right number up to the difference of the exponent biases.
  const uint32_t shifted_bits = uint32_t(value.bits & 0x7fff) << 13;
  const uint32_t magnitude_bits = bit_cast<uint32_t>(bit_cast<float>(shifted_bits) * 0x1p112f);
  const uint32_t nonfinite_exponent = shifted_bits >= 0x0f800000u ? 0x7f800000u : 0u;
  return bit_cast<float>(magnitude_bits | nonfinite_exponent | uint32_t(value.bits & 0x8000) << 16);
#endif
}

// Adds `carry` to the 13 bits that float16 lacks, and drops them. This inverts `widen`.
SZMOD_INLINE Float16 truncate_to_float16(float value, uint32_t carry) {
  const uint32_t bits = bit_cast<uint32_t>(value * 0x1p-112f) + carry;
  return {uint16_t((bits >> 16 & 0x8000u) | bits >> 13)};
}

// Rounds to nearest. `value` must lie in the finite range of S.
template <class S>
SZMOD_INLINE S narrow(Real<S> value) {
  if constexpr (sizeof(S) > 2) {
    return value;
  } else {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    if constexpr (std::is_same_v<S, BFloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    }
    return {uint16_t(pair)};
#else
    const uint32_t bits = bit_cast<uint32_t>(value);
    if constexpr (std::is_same_v<S, BFloat16>) {
      return {uint16_t((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
    } else {
      // Adding a number whose own spacing is that of float16 makes the hardware round.
      const float rounder = max(bit_cast<float>(bits & 0x7f800000u) * 0x1p13f, 0.5f);
      return truncate_to_float16(std::copysign((std::fabs(value) + rounder) - rounder, value), 0);
    }
#endif
  }
}

// Rounds 16-bit types up or down so that the mean is `value`; small updates then add up.
template <class S>
SZMOD_INLINE S narrow_stochastic(Real<S> value, uint32_t random_bits) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return {uint16_t((bit_cast<uint32_t>(value) + (random_bits >> 16)) >> 16)};
  } else if constexpr (std::is_same_v<S, Float16>) {
    return truncate_to_float16(value, random_bits >> 19);
  } else {
    return value;
  }
}

}  // namespace szmod
