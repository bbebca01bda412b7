// Functions of packs. On x86 they call SLEEF, whose functions torch's library exports.
#pragma once

#include "szmod/pack.h"

namespace szmod::packs {

template <class P, class Function, class... Packs>
SZMOD_INLINE P map_lanes(Function function, Packs... packs) {
  using T = decltype(P{}[0]);
  P result;
  SZMOD_FOR_EACH_VECTOR(P) {
    // A plain loop over one vector is what compilers turn into one instruction.
    typename P::Vector vector;
    SZMOD_NO_UNROLL
    for (int lane = 0; lane < P::kLanes; ++lane) {
      VectorTraits<T>::set(vector, lane, function(VectorTraits<T>::get(packs.vectors[v], lane)...));
    }
    result.vectors[v] = vector;
  }
  return result;
}

#define SZMOD_LANEWISE(name, function)                                                        \
  template <class T, int N, class... Packs>                                                   \
  SZMOD_INLINE Pack<T, N> name(Pack<T, N> first, Packs... others) {                           \
    return map_lanes<Pack<T, N>>([](auto... x) { return function(x...); }, first, others...); \
  }

#if defined(__AVX2__) && !defined(__CUDACC__) && !defined(SZMOD_EMULATED_CUDA)
using FloatVector = VectorTraits<float>::Vector;
using DoubleVector = VectorTraits<double>::Vector;
#if defined(__AVX512F__)
#define SZMOD_SLEEF_SUFFIXES "f16", "d8"
#else
#define SZMOD_SLEEF_SUFFIXES "f8", "d4"
#endif
#define SZMOD_EXTRA_PARAMETERS_1(Vector)
#define SZMOD_EXTRA_PARAMETERS_2(Vector) , Vector
#define SZMOD_SLEEF(name, accuracy, arity, float_suffix, double_suffix)                     \
  FloatVector sleef_##name(FloatVector SZMOD_EXTRA_PARAMETERS_##arity(FloatVector)) asm(    \
      "Sleef_" #name float_suffix accuracy);                                                \
  DoubleVector sleef_##name(DoubleVector SZMOD_EXTRA_PARAMETERS_##arity(DoubleVector)) asm( \
      "Sleef_" #name double_suffix accuracy);                                               \
  template <class T, int N, class... Packs>                                                 \
  SZMOD_INLINE Pack<T, N> name(Pack<T, N> first, Packs... others) {                         \
    SZMOD_FOR_EACH_VECTOR(decltype(first)) {                                                \
      first.vectors[v] = sleef_##name(first.vectors[v], others.vectors[v]...);              \
    }                                                                                       \
    return first;                                                                           \
  }
#define SZMOD_EXPAND(macro, ...) macro(__VA_ARGS__)
#define SZMOD_MATH(name, accuracy, arity) \
  SZMOD_EXPAND(SZMOD_SLEEF, name, accuracy, arity, SZMOD_SLEEF_SUFFIXES)
#else
#define SZMOD_MATH(name, accuracy, arity) SZMOD_LANEWISE(name, std::name)
#endif

// The suffix is the maximum error, in tenths of an ULP.
SZMOD_MATH(exp, "_u10", 1)
SZMOD_MATH(expm1, "_u10", 1)
SZMOD_MATH(log, "_u35", 1)
SZMOD_MATH(log1p, "_u10", 1)
SZMOD_MATH(sin, "_u35", 1)
SZMOD_MATH(cos, "_u35", 1)
SZMOD_MATH(tan, "_u35", 1)
SZMOD_MATH(asin, "_u35", 1)
SZMOD_MATH(acos, "_u35", 1)
SZMOD_MATH(atan, "_u35", 1)
SZMOD_MATH(sinh, "_u10", 1)
SZMOD_MATH(cosh, "_u10", 1)
SZMOD_MATH(tanh, "_u35", 1)
SZMOD_MATH(asinh, "_u10", 1)
SZMOD_MATH(acosh, "_u10", 1)
SZMOD_MATH(atanh, "_u10", 1)
SZMOD_MATH(erf, "_u10", 1)
SZMOD_MATH(erfc, "_u15", 1)
SZMOD_MATH(lgamma, "_u10", 1)
SZMOD_MATH(atan2, "_u35", 2)
SZMOD_MATH(hypot, "_u35", 2)
SZMOD_MATH(pow, "_u10", 2)
SZMOD_MATH(fmod, "", 2)

SZMOD_LANEWISE(abs, std::fabs)
SZMOD_LANEWISE(sqrt, std::sqrt)
SZMOD_LANEWISE(floor, std::floor)
SZMOD_LANEWISE(ceil, std::ceil)
SZMOD_LANEWISE(trunc, std::trunc)
SZMOD_LANEWISE(round, std::rint)
SZMOD_LANEWISE(to_float32, float)

// Generated code is built without contraction, so that equal inputs always give equal bits. Only
// its sums of products are fused, by this function.
#if defined(__FP_FAST_FMA) || defined(__CUDACC__)
SZMOD_LANEWISE(multiply_add, std::fma)
#else
template <class P>
SZMOD_INLINE P multiply_add(P a, P b, P c) {
  return a * b + c;
}
#endif

// By Horner's rule, from the highest power down.
template <class P, class... Coefficients>
SZMOD_INLINE P evaluate_polynomial(P x, float first, Coefficients... others) {
  P total(first);
  ((total = multiply_add(total, x, P(others))), ...);
  return total;
}

#if defined(SZMOD_SLEEF_SUFFIXES)
// Softmax spends a third of its time here, and a call into SLEEF spills every vector register. The
// maximum error is 1 ULP, as in SLEEF.
template <int N>
SZMOD_INLINE Pack<float, N> exp(Pack<float, N> x) {
  using P = Pack<float, N>;
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  constexpr double kLn2 = 0.6931471805599453;
  // Adding `rounder` rounds to an integer n, and leaves n + 2 * 127 in the low bits.
  const P rounder(0x1.8p23f + 2 * 127), limit(110.0f);
  x = where(limit < x, limit, where(x < -limit, -limit, x));
  const P rounded = multiply_add(x, P(float(1 / kLn2)), rounder), n = rounded - rounder;
  const P remainder =
      multiply_add(n, P(float(float(kLn2) - kLn2)), multiply_add(n, P(float(-kLn2)), x));
  P result = evaluate_polynomial(remainder, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f,
                                 0.5f, 1.f, 1.f);
  // Two factors make 2^n, which alone might not be a normal number.
  SZMOD_FOR_EACH_VECTOR(P) {
    const Bits exponents = Bits(rounded.vectors[v]), half = exponents >> 1;
    result.vectors[v] =
        result.vectors[v] * FloatVector(half << 23) * FloatVector((exponents - half) << 23);
  }
  return result;
}
#endif

// function(a + da, b + db) - function(a, b) in float64, for deltas that float32 would round away.
template <class Function, int N, class P = Pack<float, N>>
SZMOD_INLINE P compute_float64_delta(Function function, Pack<float, N> a, P b, P da, P db) {
  using DoublePack = Pack<double, 1>;
  float operands[4 * P::kWidth], deltas[P::kWidth];
  double widened[4 * P::kWidth];
  a.store(operands), b.store(operands + P::kWidth);
  da.store(operands + 2 * P::kWidth), db.store(operands + 3 * P::kWidth);
  for (int i = 0; i < 4 * P::kWidth; ++i) widened[i] = operands[i];
  for (int first = 0; first < P::kWidth; first += DoublePack::kWidth) {
    const auto load_row = [&](int row) {
      return DoublePack::load(widened + row * P::kWidth + first);
    };
    (function(load_row(0) + load_row(2), load_row(1) + load_row(3)) -
     function(load_row(0), load_row(1)))
        .store(widened + first);
  }
  for (int i = 0; i < P::kWidth; ++i) deltas[i] = float(widened[i]);
  return P::load(deltas);
}

// GELU spends most of its time here, and SLEEF's erf takes four times as long. This rational
// function is a minimax fit on [0, 3.92], beyond which erf rounds to 1; its maximum error is 6 ULP.
template <int N>
SZMOD_INLINE Pack<float, N> erf(Pack<float, N> x) {
  using P = Pack<float, N>;
  x = minimum(maximum(x, P(-3.92f)), P(3.92f));
  const P square = x * x;
  return x *
         evaluate_polynomial(square, 0.00023038227f, 0.003581175f, 0.051498704f, 0.18972002f,
                             1.1283791f) /
         evaluate_polynomial(square, -1.1220997e-7f, 2.3159559e-5f, 0.0010538243f, 0.014426709f,
                             0.112800114f, 0.5014674f, 1.0f);
}

}  // namespace szmod::packs
