// NVIDIA's conversion and special-function instructions. See scalar.h for what each one promises.

#pragma once

#include "arch/types.h"

#define CK_BUILTIN(name) ::name
#define CK_LIBM(name) ::name

namespace ck::native {

template <class T>
constexpr bool converts =
    is_one_of<T, f16, bf16> || (__CUDA_ARCH__ >= 890 && is_one_of<T, e4m3, e5m2>);

template <class T>
CK_DEVICE Vec<f32, 2> widen_pair(u32 pair) {
  if constexpr (is_same<T, bf16>) {
    return {bit_cast<f32>(pair << 16), bit_cast<f32>(pair & 0xFFFF0000)};
  } else {
    if constexpr (is_same<T, e4m3>)
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(pair)));
    if constexpr (is_same<T, e5m2>)
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(u16(pair)));
    f32 first, second;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(first), "=f"(second)
        : "r"(pair));
    return {first, second};
  }
}

template <class T>
CK_DEVICE u32 narrow_pair(f32 first, f32 second) {
  Unsigned<2 * sizeof(T)> pair;
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else if constexpr (is_same<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

constexpr bool fp8_saturates = true;

CK_DEVICE i32 truncate_to_i32(f32 x) { return __float2int_rz(x); }
CK_DEVICE i32 round_to_i32(f32 x) { return __float2int_rn(x); }

CK_DEVICE u32 saturate_to_i8x4(i32 a, i32 b, i32 c, i32 d) {
  u32 word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, 0;" : "=r"(word) : "r"(c), "r"(d));
  asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
  return word;
}

#define CK_UNARY(name, instruction)                 \
  CK_DEVICE f32 name(f32 x) {                       \
    f32 y;                                          \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
CK_UNARY(exp2, "ex2.approx.ftz.f32")
CK_UNARY(log2, "lg2.approx.f32")
CK_UNARY(reciprocal, "rcp.approx.ftz.f32")
CK_UNARY(sqrt, "sqrt.approx.f32")
#undef CK_UNARY

// Not assembly, which the compiler never moves out of a loop: a norm's is the same for many rows.
CK_DEVICE f32 rsqrt(f32 x) { return rsqrtf(x); }

#define CK_BINARY(name, instruction)                            \
  CK_DEVICE f32 name(f32 a, f32 b) {                            \
    f32 y;                                                      \
    asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); \
    return y;                                                   \
  }
CK_BINARY(divide, "div.full.f32")
CK_BINARY(maximum, "max.NaN.f32")
CK_BINARY(minimum, "min.NaN.f32")
#undef CK_BINARY

CK_DEVICE f32 fma(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
CK_DEVICE f32 at_least(f32 x, f32 floor) { return ::fmaxf(x, floor); }
CK_DEVICE f32 clamp_to_unit(f32 x) { return __saturatef(x); }

}  // namespace ck::native
