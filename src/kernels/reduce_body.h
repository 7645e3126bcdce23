#pragma once

// The reduction kernels, compiled once for each instruction set. They are loops of a fixed length
// over a few registers' worth of values, which compilers turn into vector code.
//
// Everything here has internal linkage and calls no inline library function: the linker would
// keep one copy of such a function, perhaps one with instructions that the processor lacks.

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "kernels/reduce.h"

namespace shardwise::detail {
namespace {

/// A format loads `kLanes` stored elements as the type that is reduced, and stores them back.
template <typename T>
struct Plain {
  using Value = T;
  static constexpr size_t kBytes = kKernelStepBytes;
  static constexpr size_t kLanes = kBytes / sizeof(T);
  static void load(const std::byte* from, T* values) { std::memcpy(values, from, kBytes); }
  static void store(const T* values, std::byte* to) { std::memcpy(to, values, kBytes); }
};

template <typename Scalar>
struct Widened {
  using Value = float;
  static constexpr size_t kBytes = 64;
  static constexpr size_t kLanes = 32;
  static void load(const std::byte* from, float* values) {
    uint16_t bits[kLanes];
    std::memcpy(bits, from, kBytes);
    for (size_t i = 0; i < kLanes; ++i) values[i] = Scalar::widen(bits[i]);
  }
  static void store(const float* values, std::byte* to) {
    uint16_t bits[kLanes];
    for (size_t i = 0; i < kLanes; ++i) bits[i] = Scalar::narrow(values[i]);
    std::memcpy(to, bits, kBytes);
  }
};

struct BFloat16Bits {
  static float widen(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_isnan(value) ? 0x7fc0 : nearest_even;
  }
};

struct HalfBits {
  static float widen(uint16_t bits) {
    const uint32_t sign = uint32_t{bits & 0x8000u} << 16;
    const uint32_t rest = bits & 0x7fffu;
    if (rest < 0x400) {  // zero or subnormal: a count of 2^-24
      const float size = static_cast<float>(rest) * 0x1p-24f;
      return __builtin_bit_cast(float, sign | __builtin_bit_cast(uint32_t, size));
    }
    const uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    return __builtin_bit_cast(float, sign | ((rest << 13) + (rebias << 23)));
  }
  static uint16_t narrow(float value) {
    const uint32_t sign = __builtin_bit_cast(uint32_t, value) >> 16 & 0x8000;
    const float size = __builtin_fabsf(value);
    if (__builtin_isnan(value)) return sign | 0x7e00;
    if (size >= 65520.0f) return sign | 0x7c00;
    // Floats near 0.5 are 2^-24 apart, so this addition rounds to a subnormal half.
    if (size < 0x1p-14f) return sign | (__builtin_bit_cast(uint32_t, size + 0.5f) & 0x7ff);
    const uint32_t bits = __builtin_bit_cast(uint32_t, size) - ((127 - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

#if defined(__AVX512F__)
struct HalfFormat : Widened<HalfBits> {
  static void load(const std::byte* from, float* values) {
    for (size_t i = 0; i < kLanes; i += 16) {
      const auto bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 2 * i));
      _mm512_storeu_ps(values + i, _mm512_maskz_cvtph_ps(0xffff, bits));
    }
  }
  static void store(const float* values, std::byte* to) {
    for (size_t i = 0; i < kLanes; i += 16) {
      const auto bits =
          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 2 * i), bits);
    }
  }
};
#elif defined(__F16C__)
struct HalfFormat : Widened<HalfBits> {
  static void load(const std::byte* from, float* values) {
    for (size_t i = 0; i < kLanes; i += 8) {
      const auto bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
      _mm256_storeu_ps(values + i, _mm256_cvtph_ps(bits));
    }
  }
  static void store(const float* values, std::byte* to) {
    for (size_t i = 0; i < kLanes; i += 8) {
      const auto bits = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), bits);
    }
  }
};
#else
using HalfFormat = Widened<HalfBits>;
#endif

template <ReduceOp kOp, typename T>
T combine(T total, T next) {
  if constexpr (kOp == ReduceOp::Min || kOp == ReduceOp::Max) {
    bool take = kOp == ReduceOp::Min ? next < total : total < next;
    if constexpr (std::is_floating_point_v<T>) take |= __builtin_isnan(next) != 0;
    return take ? next : total;
  } else if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::make_unsigned_t<std::common_type_t<T, int>>;
    const Wrapping a = static_cast<std::make_unsigned_t<T>>(total);
    const Wrapping b = static_cast<std::make_unsigned_t<T>>(next);
    return static_cast<T>(kOp == ReduceOp::Product ? a * b : a + b);
  } else {
    return kOp == ReduceOp::Product ? total * next : total + next;
  }
}

/// Combines one block. `fetch(source, values)` loads it; every load comes before the store.
template <typename Format, ReduceOp kOp, bool kComplex, typename Fetch>
[[gnu::always_inline]] inline void reduce_block(std::byte* out, int count, Fetch fetch) {
  using Value = typename Format::Value;
  Value total[Format::kLanes];
  fetch(0, total);
  for (int source = 1; source < count; ++source) {
    Value next[Format::kLanes];
    fetch(source, next);
    if constexpr (kComplex) {
      for (size_t i = 0; i < Format::kLanes; i += 2) {
        const Value real = total[i] * next[i] - total[i + 1] * next[i + 1];
        total[i + 1] = total[i] * next[i + 1] + total[i + 1] * next[i];
        total[i] = real;
      }
    } else {
      for (size_t i = 0; i < Format::kLanes; ++i) total[i] = combine<kOp>(total[i], next[i]);
    }
  }
  if constexpr (kOp == ReduceOp::Mean) {
    for (Value& value : total) value /= static_cast<Value>(count);
  }
  Format::store(total, out);
}

template <typename Format, ReduceOp kOp, bool kComplex = false>
void reduce_span(std::byte* out, const std::byte* const* sources, int count, size_t bytes) {
  using Value = typename Format::Value;
  size_t done = 0;
  for (; done + Format::kBytes <= bytes; done += Format::kBytes) {
    reduce_block<Format, kOp, kComplex>(out + done, count, [=](int source, Value* values) {
      Format::load(sources[source] + done, values);
    });
  }
  if (done == bytes) return;
  std::byte tail[Format::kBytes];
  reduce_block<Format, kOp, kComplex>(tail, count, [=](int source, Value* values) {
    std::byte padded[Format::kBytes] = {};
    std::memcpy(padded, sources[source] + done, bytes - done);
    Format::load(padded, values);
  });
  std::memcpy(out + done, tail, bytes - done);
}

template <typename Format>
Kernel real_kernel(ReduceOp op) {
  if (op == ReduceOp::Sum) return reduce_span<Format, ReduceOp::Sum>;
  if (op == ReduceOp::Min) return reduce_span<Format, ReduceOp::Min>;
  if (op == ReduceOp::Max) return reduce_span<Format, ReduceOp::Max>;
  if (op == ReduceOp::Product) return reduce_span<Format, ReduceOp::Product>;
  if constexpr (std::is_floating_point_v<typename Format::Value>) {
    return reduce_span<Format, ReduceOp::Mean>;
  }
  return nullptr;
}

template <typename T>
Kernel complex_kernel(ReduceOp op) {
  if (op == ReduceOp::Min || op == ReduceOp::Max) return nullptr;
  if (op == ReduceOp::Product) return reduce_span<Plain<T>, ReduceOp::Product, true>;
  return real_kernel<Plain<T>>(op);
}

inline Kernel find_kernel(Element element, ReduceOp op) {
  switch (element) {
    case Element::UInt8:
      return real_kernel<Plain<uint8_t>>(op);
    case Element::Int8:
      return real_kernel<Plain<int8_t>>(op);
    case Element::Int16:
      return real_kernel<Plain<int16_t>>(op);
    case Element::Int32:
      return real_kernel<Plain<int32_t>>(op);
    case Element::Int64:
      return real_kernel<Plain<int64_t>>(op);
    case Element::Half:
      return real_kernel<HalfFormat>(op);
    case Element::BFloat16:
      return real_kernel<Widened<BFloat16Bits>>(op);
    case Element::Float:
      return real_kernel<Plain<float>>(op);
    case Element::Double:
      return real_kernel<Plain<double>>(op);
    case Element::ComplexFloat:
      return complex_kernel<float>(op);
    case Element::ComplexDouble:
      return complex_kernel<double>(op);
  }
  return nullptr;
}

}  // namespace
}  // namespace shardwise::detail
