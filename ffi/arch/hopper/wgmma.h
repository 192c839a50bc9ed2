// Hopper's warpgroup matrix instruction: 64 x N sums in registers, B in shared memory, A in either.
//
// Warp w of the warpgroup holds rows 16w to 16w + 15. Of every 8 columns j, lane l holds
// sums[4j + 2h + e]: row l / 4 + 8h, column 8j + 2 (l % 4) + e.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

constexpr int wgmma_rows = 64;
constexpr int wgmma_depth_bytes = 32;  // of K, in one instruction

// Describes an operand made of swizzled boxes whose rows are `RowBytes` long (64 or 128).
// Where M or N runs along the rows, `BoxBytes` leads to the box with its next values.
template <int RowBytes, int BoxBytes>
CK_DEVICE u64 matrix_descriptor(SharedAddress start) {
  constexpr u32 swizzle_mode = RowBytes == 128 ? 1 : 2;
  constexpr u32 high = swizzle_mode << 30 | 8 * RowBytes / 16;
  // A block's shared addresses carry its rank in the cluster in their upper bits.
  return u64(high) << 32 | (BoxBytes / 16 << 16 | (start & 0x3ffff) / 16);
}

// Moves a descriptor's start. No carry reaches the upper word, which saves an addition.
CK_DEVICE u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000) | (u32(descriptor) + bytes / 16);
}

}  // namespace ck::hopper

#if defined(CK_EMULATED)
#include "arch/hopper/emulated/wgmma.h"
#else

namespace ck::hopper {

// Orders earlier accesses to the sums' registers before the products that follow.
CK_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

CK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the last `Pending` committed groups are complete.
template <int Pending>
CK_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Tells the emulator that no one will use the next group's sums, so that it may read any bytes.
CK_DEVICE void discard_products(bool /*are_unused*/) {}

// The compiler moves no read or write of `values` across this point. It does not know that a
// `wgmma` keeps using its registers until `wgmma_wait`.
template <class T, int Count>
CK_DEVICE void pin_registers(T (&values)[Count]) {
  CK_UNROLL
  for (int i = 0; i < Count; ++i) {
    if constexpr (is_same<T, f32>) {
      asm volatile("" : "+f"(values[i])::"memory");
    } else {
      asm volatile("" : "+r"(values[i])::"memory");
    }
  }
}

// Assembly names each register, so the lists for every width are built up by the preprocessor.
// clang-format off
#define CK_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CK_NAMES_32 CK_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CK_NAMES_48 CK_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define CK_NAMES_64 CK_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define CK_NAMES_80 CK_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define CK_NAMES_96 CK_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define CK_NAMES_112 CK_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define CK_NAMES_128 CK_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define CK_NAMES_144 CK_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define CK_NAMES_160 CK_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define CK_NAMES_176 CK_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define CK_NAMES_192 CK_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define CK_NAMES_208 CK_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define CK_NAMES_224 CK_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define CK_NAMES_240 CK_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define CK_NAMES_256 CK_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define CK_FOUR(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define CK_SUMS_16(c) CK_FOUR(c, 0), CK_FOUR(c, 4)
#define CK_SUMS_32(c) CK_SUMS_16(c), CK_FOUR(c, 8), CK_FOUR(c, 12)
#define CK_SUMS_48(c) CK_SUMS_32(c), CK_FOUR(c, 16), CK_FOUR(c, 20)
#define CK_SUMS_64(c) CK_SUMS_48(c), CK_FOUR(c, 24), CK_FOUR(c, 28)
#define CK_SUMS_80(c) CK_SUMS_64(c), CK_FOUR(c, 32), CK_FOUR(c, 36)
#define CK_SUMS_96(c) CK_SUMS_80(c), CK_FOUR(c, 40), CK_FOUR(c, 44)
#define CK_SUMS_112(c) CK_SUMS_96(c), CK_FOUR(c, 48), CK_FOUR(c, 52)
#define CK_SUMS_128(c) CK_SUMS_112(c), CK_FOUR(c, 56), CK_FOUR(c, 60)
#define CK_SUMS_144(c) CK_SUMS_128(c), CK_FOUR(c, 64), CK_FOUR(c, 68)
#define CK_SUMS_160(c) CK_SUMS_144(c), CK_FOUR(c, 72), CK_FOUR(c, 76)
#define CK_SUMS_176(c) CK_SUMS_160(c), CK_FOUR(c, 80), CK_FOUR(c, 84)
#define CK_SUMS_192(c) CK_SUMS_176(c), CK_FOUR(c, 88), CK_FOUR(c, 92)
#define CK_SUMS_208(c) CK_SUMS_192(c), CK_FOUR(c, 96), CK_FOUR(c, 100)
#define CK_SUMS_224(c) CK_SUMS_208(c), CK_FOUR(c, 104), CK_FOUR(c, 108)
#define CK_SUMS_240(c) CK_SUMS_224(c), CK_FOUR(c, 112), CK_FOUR(c, 116)
#define CK_SUMS_256(c) CK_SUMS_240(c), CK_FOUR(c, 120), CK_FOUR(c, 124)

// Each width, with the names of the operands that follow its sums.
#define CK_FOR_WIDTHS(X) \
  X(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14") \
  X(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22") \
  X(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30") \
  X(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38") \
  X(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46") \
  X(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54") \
  X(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62") \
  X(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70") \
  X(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78") \
  X(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86") \
  X(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94") \
  X(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102") \
  X(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  X(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
  X(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
  X(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

#define CK_WGMMA(n, types, constraint, factors, flag, options, ...)                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                  \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" CK_NAMES_##n "}, " \
               factors ", add" options "; }"                                        \
               : CK_SUMS_##n(constraint)                                            \
               : __VA_ARGS__)

#define CK_FROM_SHARED(n, types, constraint, factors, flag, options) \
  CK_WGMMA(n, types, constraint, factors, flag, options,             \
           "l"(a), "l"(b), "r"(int(add)), "n"(int(!AAlongK)), "n"(int(!BAlongK)))

#define CK_FROM_SHARED_OF_WIDTH(n, a, b, flag, ta, tb, ...)                                \
  if constexpr (2 * Count == n) {                                                          \
    if constexpr (is_same<A, bf16>)                                                        \
      CK_FROM_SHARED(n, "k16.f32.bf16.bf16", "+f", a ", " b, flag, ", 1, 1, " ta ", " tb); \
    else if constexpr (is_same<A, f16>)                                                    \
      CK_FROM_SHARED(n, "k16.f32.f16.f16", "+f", a ", " b, flag, ", 1, 1, " ta ", " tb);   \
    else if constexpr (is_same<A, i8>)                                                     \
      CK_FROM_SHARED(n, "k32.s32.s8.s8", "+r", a ", " b, flag, "");                        \
    else if constexpr (is_same<A, e4m3> && is_same<B, e4m3>)                               \
      CK_FROM_SHARED(n, "k32.f32.e4m3.e4m3", "+f", a ", " b, flag, ", 1, 1");              \
    else if constexpr (is_same<A, e4m3>)                                                   \
      CK_FROM_SHARED(n, "k32.f32.e4m3.e5m2", "+f", a ", " b, flag, ", 1, 1");              \
    else if constexpr (is_same<B, e4m3>)                                                   \
      CK_FROM_SHARED(n, "k32.f32.e5m2.e4m3", "+f", a ", " b, flag, ", 1, 1");              \
    else                                                                                   \
      CK_FROM_SHARED(n, "k32.f32.e5m2.e5m2", "+f", a ", " b, flag, ", 1, 1");              \
  }

#define CK_FROM_REGISTERS(n, types, a0, a1, a2, a3, descriptor, flag, tb)                        \
  CK_WGMMA(n, types, "+f", "{" a0 ", " a1 ", " a2 ", " a3 "}, " descriptor, flag, ", 1, 1, " tb, \
           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(!BAlongK)))

#define CK_FROM_REGISTERS_OF_WIDTH(n, a0, a1, a2, a3, b, flag, tb)            \
  if constexpr (2 * Count == n) {                                             \
    if constexpr (is_same<T, bf16>)                                           \
      CK_FROM_REGISTERS(n, "k16.f32.bf16.bf16", a0, a1, a2, a3, b, flag, tb); \
    else                                                                      \
      CK_FROM_REGISTERS(n, "k16.f32.f16.f16", a0, a1, a2, a3, b, flag, tb);   \
  }
// clang-format on

// Starts sums = a b, or sums += a b if `add`. An operand is "along K" if K runs along its rows in
// shared memory, which 8-bit operands must be.
template <class A, class B, bool AAlongK, bool BAlongK, class Sum, int Count>
CK_DEVICE void wgmma_async(Sum (&sums)[Count], u64 a, u64 b, bool add) {
  static_assert(Count % 8 == 0 && Count <= 128, "N is 16, 32, ... or 256");
  static_assert(sizeof(A) == 2 || (AAlongK && BAlongK), "8-bit operands cannot be transposed");
  CK_FOR_WIDTHS(CK_FROM_SHARED_OF_WIDTH)
}

// The same with A in registers: four pairs of 16-bit values, which lie as 16 columns of sums do.
template <class T, bool BAlongK, int Count>
CK_DEVICE void wgmma_async(f32 (&sums)[Count], const u32 (&a)[4], u64 b, bool add) {
  static_assert(Count % 8 == 0 && Count <= 128, "N is 16, 32, ... or 256");
  static_assert(is_one_of<T, f16, bf16>);
  CK_FOR_WIDTHS(CK_FROM_REGISTERS_OF_WIDTH)
}

}  // namespace ck::hopper

#endif
