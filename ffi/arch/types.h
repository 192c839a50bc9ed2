// Element types, vectors, and the few generic tools that kernels need in place of the standard
// library, which run-time compilers do not have.

#pragma once

#include "arch/target.h"

namespace ck {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Narrow floats are storage only: `convert` them to compute.
// clang-format off
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e4m3_fnuz { u8 bits; };
struct e5m2_fnuz { u8 bits; };
struct e8m0 { u8 bits; };  // a power of two, as a scale
// Each of these is two values, the first in the low half.
struct i4 { u8 bits; };
struct u4 { u8 bits; };
struct e2m1 { u8 bits; };
// clang-format on

// A descriptor for Hopper's TMA.
struct alignas(128) TensorMap {
  u64 words[16];
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T, class... Candidates>
constexpr bool is_one_of = (is_same<T, Candidates> || ...);

template <class T>
constexpr bool is_fp8 = is_one_of<T, e4m3, e5m2, e4m3_fnuz, e5m2_fnuz>;
template <class T>
constexpr bool is_narrow_float = is_one_of<T, f16, bf16> || is_fp8<T>;
template <class T>
constexpr bool is_float = is_one_of<T, f32, f64> || is_narrow_float<T>;
template <class T>
constexpr bool is_signed = is_one_of<T, i4, i8, i16, i32, i64>;
template <class T>
constexpr bool is_small_integer = is_one_of<T, i4, u4, i8, u8>;

template <class T>
constexpr int bits_of = is_one_of<T, i4, u4, e2m1> ? 4 : 8 * sizeof(T);

namespace detail {

template <bool condition, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};

}  // namespace detail

template <bool condition, class A, class B>
using Conditional = typename detail::Choice<condition, A, B>::Type;

template <int bytes>
using Unsigned =
    Conditional<bytes == 1, u8, Conditional<bytes == 2, u16, Conditional<bytes == 4, u32, u64>>>;

// The type that holds one value of T in a register.
template <class T>
using Unpacked = Conditional<is_same<T, i4>, i8, T>;

template <class To, class From>
CK_DEVICE To bit_cast(const From& x) {
  return __builtin_bit_cast(To, x);
}

template <class A, class B>
constexpr auto min(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

template <class A, class B>
constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// The widest single access, up to 16 bytes, that divides `bytes`.
constexpr int access_bytes(int bytes) { return min(bytes & -bytes, 16); }

// Whether a vector's elements share 32-bit registers.
template <class T, int N>
constexpr bool is_packed = family != Family::cpu && sizeof(T) < 4 && sizeof(T) * N % 4 == 0;

template <class T, int N, bool packed = is_packed<T, N>>
struct alignas(max(access_bytes(sizeof(T) * N), int(alignof(T)))) Vec {
  T elements[N];

  CK_DEVICE T& operator[](int i) { return elements[i]; }
  CK_DEVICE const T& operator[](int i) const { return elements[i]; }
};

// Held as words. Given an array of narrow elements, compilers spend a register on each.
template <class T, int N>
struct alignas(access_bytes(sizeof(T) * N)) Vec<T, N, true> {
  union {
    u32 words[sizeof(T) * N / 4];
    T elements[N];
  };

  CK_DEVICE T& operator[](int i) { return elements[i]; }
  CK_DEVICE T operator[](int i) const {
    constexpr int per_word = 4 / sizeof(T);
    const u32 shifted = words[i / per_word] >> (i % per_word * 8 * sizeof(T));
    return bit_cast<T>(static_cast<Unsigned<sizeof(T)>>(shifted));
  }
};

#if defined(CK_AMD)
// Clang returns a struct of one bool as a bit, and then keeps it in LDS to read it as a byte.
template <>
struct Vec<bool, 1, false> {
  union {
    bool elements[1];
    u8 byte;
  };

  CK_DEVICE bool& operator[](int i) { return elements[i]; }
  CK_DEVICE bool operator[](int i) const { return elements[i]; }
};
#endif

// An integer that is a type, so that a generic lambda can use it as a constant.
template <int N>
struct Index {
  static constexpr int value = N;
  constexpr operator int() const { return N; }
};

// Calls `body(Index<first>{})` to `body(Index<first + N - 1>{})`, in order.
template <int N, int first = 0, class Body>
CK_DEVICE void static_for(Body&& body) {
  if constexpr (N == 1) {
    body(Index<first>{});
  } else if constexpr (N > 1) {
    static_for<N / 2, first>(body);
    static_for<N - N / 2, first + N / 2>(body);
  }
}

// An aggregate: `Tuple<A, B>{a, b}`.
template <class... Ts>
struct Tuple {};
template <class T>
struct Tuple<T> {
  T head;
};
template <class T, class Next, class... Rest>
struct Tuple<T, Next, Rest...> {
  T head;
  Tuple<Next, Rest...> tail;
};

template <int I, class AnyTuple>
CK_DEVICE auto& get(AnyTuple& tuple) {
  if constexpr (I == 0) {
    return tuple.head;
  } else {
    return get<I - 1>(tuple.tail);
  }
}

}  // namespace ck
