// Moves values between shared memory and the lanes that hold them as parts of 8 x 8 matrices.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

// Four matrices of 16-bit values. Lane l holds values 2 (l % 4) and the next of row l / 4 of each,
// and gives the address of row l % 8 of matrix l / 8.
CK_DEVICE void store_matrices(SharedAddress row, const Vec<u32, 4>& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

CK_DEVICE Vec<u32, 4> load_matrices(SharedAddress row) {
  Vec<u32, 4> pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
  return pairs;
}

}  // namespace ck::hopper
