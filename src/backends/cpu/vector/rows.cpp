// RowRoutines: conversions, quantization and activations over one run of elements.
#include <hwy/contrib/math/math-inl.h>

#include <cstring>

#include "backends/cpu/vector/simd.hpp"
#include "core/turn.hpp"

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {
namespace {

// Where the hardware cannot convert f16, Highway's stand-in loses infinities and NaNs.
template <class T>
constexpr bool kConvertedByLane =
    hwy::IsSame<T, hwy::float16_t>() && !HWY_ARCH_ARM_A64 && !(HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2);

template <class T>
HWY_INLINE Floats load_as_floats(const T* from) {
  if constexpr (hwy::IsSame<T, float>()) {
    return load(from);
  } else if constexpr (kConvertedByLane<T>) {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = decode_f16(hwy::BitCastScalar<uint16_t>(from[i]));
    return load(lanes);
  } else {
    return hn::PromoteTo(kF32, hn::LoadU(hn::Rebind<T, decltype(kF32)>(), from));
  }
}

template <class T>
HWY_INLINE void store_floats_as(Floats values, T* to) {
  if constexpr (hwy::IsSame<T, float>()) {
    store(values, to);
  } else if constexpr (kConvertedByLane<T>) {
    float lanes[kLanes];
    store(values, lanes);
    for (int i = 0; i < kLanes; ++i) to[i] = hwy::BitCastScalar<T>(encode_f16(lanes[i]));
  } else {
    const hn::Rebind<T, decltype(kF32)> narrow;
    hn::StoreU(hn::DemoteTo(narrow, values), narrow, to);
  }
}

// The last, partial vector of a run; its other lanes are zero.
template <class T>
HWY_INLINE Floats load_tail(const T* from, int64_t count) {
  T lanes[kLanes] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return load_as_floats(lanes);
}

template <class T>
void read_from(const T* from, int64_t count, float* to) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) store(load_as_floats(from + i), to + i);
  if (i < count) hn::StoreN(load_tail(from + i, count - i), kF32, to + i, count - i);
}

template <class T>
void write_to(const float* from, int64_t count, T* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_floats_as(load(from + i), to + i);
  if (i == count) return;
  T lanes[kLanes];
  store_floats_as(load_tail(from + i, count - i), lanes);
  std::memcpy(to + i, lanes, (count - i) * sizeof(T));
}

template <class T>
void add_from(const T* from, int64_t count, float factor, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(hn::MulAdd(load_as_floats(from + i), splat(factor), load(to + i)), to + i);
  }
  if (i < count) store(hn::MulAdd(load_tail(from + i, count - i), splat(factor), load(to + i)), to + i);
}

// Calls `use` with a null pointer to the type that `dtype` names.
template <class Use>
HWY_INLINE void with_type(DType dtype, const Use& use) {
  if (dtype == DType::f32) return use(static_cast<float*>(nullptr));
  if (dtype == DType::bf16) return use(static_cast<hwy::bfloat16_t*>(nullptr));
  use(static_cast<hwy::float16_t*>(nullptr));
}

void read(DType dtype, const std::byte* from, int64_t count, float* to) {
  with_type(dtype, [&]<class T>(T*) { read_from(reinterpret_cast<const T*>(from), count, to); });
}

void write(const float* from, int64_t count, DType dtype, std::byte* to) {
  with_type(dtype, [&]<class T>(T*) { write_to(from, count, reinterpret_cast<T*>(to)); });
}

void add(DType dtype, const std::byte* from, int64_t count, float factor, float* to) {
  with_type(dtype, [&]<class T>(T*) { add_from(reinterpret_cast<const T*>(from), count, factor, to); });
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), small, splat(1)) / (splat(1) + small);
}

// The normal distribution's tail comes from Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
HWY_INLINE Floats gelu(Floats x) {
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  Floats series = hn::MulAdd(t, splat(1.061405429F), splat(-1.453152027F));
  series = hn::MulAdd(series, t, splat(1.421413741F));
  series = hn::MulAdd(series, t, splat(-0.284496736F));
  series = hn::MulAdd(series, t, splat(0.254829592F));
  const Floats tail = splat(0.5F) * t * series * exp_nonpositive(splat(-0.5F) * x * x);
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = 2 * 0.7978845608F;
  return x * sigmoid(x * hn::MulAdd(x * x, splat(kSlope * 0.044715F), splat(kSlope)));
}

HWY_INLINE Floats silu(Floats x) { return x * sigmoid(x); }
HWY_INLINE Floats relu(Floats x) { return hn::IfThenZeroElse(x < splat(0), x); }

template <Floats (*Function)(Floats)>
void transform(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(Function(load(values + i)), values + i);
}

void activate(Epilogue epilogue, float* values, int64_t count) {
  switch (epilogue) {
    case Epilogue::none:
      return;
    case Epilogue::gelu:
      return transform<gelu>(values, count);
    case Epilogue::gelu_tanh:
      return transform<gelu_tanh>(values, count);
    case Epilogue::silu:
      return transform<silu>(values, count);
    case Epilogue::relu:
      return transform<relu>(values, count);
  }
}

void cap(float softcap, float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i);
    store(hn::IfThenElse(hn::IsNaN(x), x, splat(softcap) * hn::Tanh(kF32, x / splat(softcap))), values + i);
  }
}

// The pairs of a turn that lie `Distance` lanes apart or less.
template <int Distance>
HWY_INLINE Floats turn_lanes(Floats own) {
  const Words lane = hn::Iota(kI32, 0);
  const Words distance = hn::Set(kI32, Distance);
  const Floats other = hn::TableLookupLanes(own, hn::IndicesFromVec(kF32, hn::Xor(lane, distance)));
  const Floats sign =
      from_bits(hn::ShiftLeft<31 - std::countr_zero(unsigned{Distance})>(hn::And(lane, distance)));
  const Floats sums = other + hn::Xor(own, sign);
  if constexpr (Distance > 1) return turn_lanes<Distance / 2>(sums);
  return sums;
}

void turn(int hadamard, float* values, int64_t count) {
  if (hadamard == 0) return;
  for (int distance = hadamard / 2; distance >= kLanes; distance /= 2) {
    for (int64_t pair = 0; pair < count / 2; pair += kLanes) {
      float* first = values + pair + (pair & -distance);
      const Floats a = load(first);
      const Floats b = load(first + distance);
      store(a + b, first);
      store(a - b, first + distance);
    }
  }
  const Floats factor = splat(turn_factor(hadamard));
  for (int64_t i = 0; i < count; i += kLanes)
    store(turn_lanes<kLanes / 2>(load(values + i)) * factor, values + i);
}

int32_t magnitude(const float* values, int64_t count) {
  Words largest = hn::Zero(kI32);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; i += kLanes) largest = hn::Max(largest, bits_of(hn::Abs(load(values + i))));
  return hn::ReduceMax(kI32, largest);
}

// The nearest integer within +-limit, plus kRounder.
HWY_INLINE Floats round_integer(Floats values, float limit) {
  return hn::Clamp(values, splat(-limit), splat(limit)) + splat(kRounder);
}

// Each code in the low bits of a 32-bit lane, sign-extended for int8.
template <CodeType Code>
HWY_INLINE Words code_of(Floats quotients) {
  const Floats values = hn::IfThenZeroElse(hn::IsNaN(quotients), quotients);
  constexpr auto kRounderBits = std::bit_cast<int32_t>(kRounder);
  if constexpr (Code == CodeType::int8) {
    return bits_of(round_integer(values, 127)) - hn::Set(kI32, kRounderBits);
  } else if constexpr (Code == CodeType::int4) {
    return bits_of(round_integer(values, 7)) - hn::Set(kI32, kRounderBits - kInt4Bias);
  } else if constexpr (Code == CodeType::e4m3) {
    return E4m3::code<-0x80>(values);
  } else {
    static_assert(Code == CodeType::e2m1);
    return E2m1::code<0x8>(values);
  }
}

HWY_INLINE Words unsigned_code_of(Floats quotients) {
  const Floats values = hn::IfThenElseZero(quotients > splat(0), quotients);
  return bits_of(round_integer(values, kLargestUnsigned)) - hn::Set(kI32, std::bit_cast<int32_t>(kRounder));
}

template <int Bits, Words (*CodeOf)(Floats)>
void encode_as(const float* values, int64_t count, float scale, std::byte* to) {
  const hn::Rebind<int8_t, decltype(kI16)> bytes;
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const auto codes = hn::OrderedDemote2To(kI16, CodeOf(load(values + i) / splat(scale)),
                                            CodeOf(load(values + i + kLanes) / splat(scale)));
    if constexpr (Bits == 8) {
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, reinterpret_cast<int8_t*>(to + i));
    } else {
      const hn::Rebind<uint8_t, decltype(kI32)> pair_bytes;
      const auto pairs = hn::BitCast(hn::ScalableTag<uint32_t>(), codes);
      hn::StoreU(hn::TruncateTo(pair_bytes, hn::Or(pairs, hn::ShiftRight<12>(pairs))), pair_bytes,
                 reinterpret_cast<uint8_t*>(to + i / 2));
    }
  }
}

void encode(CodeType code, const float* values, int64_t count, float scale, std::byte* to) {
  visit_code(code, []<CodeType Code> { return &encode_as<code_bits(Code), code_of<Code>>; })(values, count,
                                                                                             scale, to);
}

void snap(CodeType code, const float* scales, float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats scaled = load(values + i) / load(scales + i);
    const Floats rounded =
        code == CodeType::int8 ? round_integer(scaled, 127) - splat(kRounder) : E4m3::nearest(scaled);
    store(rounded * load(scales + i), values + i);
  }
}

}  // namespace

extern const RowRoutines kRows{
    read, write, add, activate, cap, turn, magnitude, encode, encode_as<4, unsigned_code_of>, snap};

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
