// What is being compiled for. The runtime defines one of CK_NVIDIA, CK_AMD, CK_EMULATED and CK_CPU,
// one CK_FAMILY_*, and CK_WAVE_SIZE. Code outside arch/ reads the constants. It tests a macro only
// around code that other targets could not parse.

#pragma once

#if defined(CK_NVIDIA)
#define CK_DEVICE __device__ __forceinline__
#define CK_UNROLL _Pragma("unroll")
#define CK_NO_UNROLL _Pragma("unroll 1")
#elif defined(CK_AMD)
// The AMD files use the compiler's attributes and builtins alone, so they need no header of HIP's.
#define CK_DEVICE inline __attribute__((device, always_inline))
#define CK_UNROLL _Pragma("unroll")
#define CK_NO_UNROLL _Pragma("unroll 1")
#elif defined(CK_CPU)
// The entry point is flattened. GCC simplifies a function before that only if it is not forced
// inline, and nested closures otherwise stay in memory and stop their loops from being vectorised.
#if defined(__clang__)
#define CK_DEVICE inline __attribute__((always_inline))
#else
#define CK_DEVICE inline
#endif
#define CK_UNROLL _Pragma("GCC unroll 16")
#define CK_NO_UNROLL _Pragma("GCC unroll 1")
#elif defined(CK_EMULATED)
// An emulated kernel takes longer to compile than to run, so nothing is forced inline or unrolled.
#define CK_DEVICE inline
#define CK_UNROLL
#define CK_NO_UNROLL
#else
#error "Define one of CK_NVIDIA, CK_AMD, CK_EMULATED and CK_CPU."
#endif

// Whether real or emulated.
#if defined(CK_FAMILY_AMPERE) || defined(CK_FAMILY_HOPPER) || defined(CK_FAMILY_BLACKWELL)
#define CK_NVIDIA_FAMILY 1
#endif

namespace ck {

enum class Family { cdna2, cdna3, cdna4, rdna2, rdna3, rdna4, ampere, hopper, blackwell, cpu };

#if defined(CK_FAMILY_CDNA2)
constexpr Family family = Family::cdna2;
#elif defined(CK_FAMILY_CDNA3)
constexpr Family family = Family::cdna3;
#elif defined(CK_FAMILY_CDNA4)
constexpr Family family = Family::cdna4;
#elif defined(CK_FAMILY_RDNA2)
constexpr Family family = Family::rdna2;
#elif defined(CK_FAMILY_RDNA3)
constexpr Family family = Family::rdna3;
#elif defined(CK_FAMILY_RDNA4)
constexpr Family family = Family::rdna4;
#elif defined(CK_FAMILY_AMPERE)
constexpr Family family = Family::ampere;
#elif defined(CK_FAMILY_HOPPER)
constexpr Family family = Family::hopper;
#elif defined(CK_FAMILY_BLACKWELL)
constexpr Family family = Family::blackwell;
#elif defined(CK_FAMILY_CPU)
constexpr Family family = Family::cpu;
#else
#error "Define one CK_FAMILY_* macro."
#endif

constexpr int wave_size = CK_WAVE_SIZE;
constexpr bool is_amd = family <= Family::rdna4;  // whether real or emulated

}  // namespace ck
