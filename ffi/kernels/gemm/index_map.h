// Index maps tell a GEMM's loaders where element (line, k) of a factor lies. A *line* is a row of A
// or a column of B. A factor's scales have a map too, in which k counts blocks.
//
// A GPU loader computes no address. It moves a map's origin, and reads runs of neighbouring
// elements: along k if the map is `k_major`, and otherwise across lines. So a map that gathers
// rows, or that takes windows from an image and reads padding as zeros, needs no loader of its own.

#pragma once

#include "arch/buffer.h"
#include "kernels/gemm/group_table.h"
#include "kernels/gemm/matrix.h"

namespace ck {

// The map of a strided matrix. The matrix's offset leads to its product of the batch, in its layer.
template <class AnyMatrix, bool is_k_major>
class StridedMap {
 public:
  using Element = typename AnyMatrix::Element;
  static constexpr bool k_major = is_k_major;
  static constexpr int alignment = AnyMatrix::alignment;  // of all runs, in elements
  static constexpr bool gathers_k = false;

  // What a thread keeps of one element, to find it again from each origin that the map is moved to.
  template <class Offset>
  using Position = Offset;

  // Whether runs of N are read by buffer loads. A position must then be under 2^31 bytes, and the
  // origin the same for a whole wave.
  template <int N, class Offset>
  static constexpr bool uses_buffer_loads =
      is_amd && is_same<Offset, u32> && alignment >= N && sizeof(Run<Element, N>) % 4 == 0 &&
      sizeof(Run<Element, N>) <= 16;

  StridedMap() = default;
  CK_DEVICE explicit StridedMap(const AnyMatrix& matrix) : matrix_(matrix) {}

  // The map whose origin is this one's element (line, k).
  CK_DEVICE StridedMap moved(i64 line, i64 k) const {
    return StridedMap(matrix_.moved(index(line, k)));
  }

  // The same, for a thread that will keep to that one line.
  CK_DEVICE StridedMap along_line(i64 line, i64 k) const { return moved(line, k); }

  // The same map, which a whole wave shares, with its origin in scalar registers. The LLVM of ROCm
  // 7 may compute that in vector ones, and would then put a loop over the lanes around each load.
  CK_DEVICE StridedMap uniform() const {
    auto words = bit_cast<Vec<u32, 2>>(matrix_.data);
    for (int i = 0; i < 2; ++i) words[i] = wave_uniform(words[i]);
    return StridedMap(
        {bit_cast<decltype(matrix_.data)>(words), matrix_.offset, matrix_.row_stride});
  }

  // `Offset` must hold the element's distance from the origin.
  template <class Offset>
  CK_DEVICE Position<Offset> position(int line, int k) const {
    Offset offset = Offset(k_major ? line : k) * Offset(matrix_.row_stride) + (k_major ? k : line);
    opaque(offset);  // or the compiler may multiply again at every step
    return offset;
  }

  // The run of N values from an element on. Only the first `count` exist; the others read as zero.
  template <int N>
  CK_DEVICE Run<Element, N> read(i64 line, i64 k, int count = N) const {
    return matrix_.template read<N>(index(line, k), count);
  }

  // If `is_void`, which holds for a whole wave or none of it, nothing exists.
  template <int N, class Offset>
  CK_DEVICE Run<Element, N> read_at(Position<Offset> position, int count, bool is_void) const {
    if constexpr (uses_buffer_loads<N, Offset>) {
      return buffer_load<Run<Element, N>>(resource(is_void), buffer_offset(position, count > 0));
    } else {
      return matrix_.template read<N>(matrix_.offset + position, is_void ? 0 : count);
    }
  }

  // As `read`, for values that no thread reads again, and which the caches need not keep.
  template <int N>
  CK_DEVICE Run<Element, N> read_once(i64 line, i64 k, int count) const {
    if constexpr (alignment >= N) {
      if (count <= 0) return {};
      return load_vec_once<sizeof(Run<Element, N>) / sizeof(Element)>(
          matrix_.address(index(line, k)));
    } else {
      return read<N>(line, k, count);
    }
  }

  // Starts to copy a run of 16 bytes to shared memory, or zeros unless it `exists`.
  template <class Offset>
  CK_DEVICE void copy_at(Position<Offset> position, bool exists, void* to) const {
    copy_async(to, matrix_.address(matrix_.offset + position), exists);
  }

  // The same by a direct load. The runs of a wave's lanes follow one another from `to` on.
  template <bool is_first>
  CK_DEVICE void load_direct_at(Position<u32> position, bool exists, bool is_void, u8* to) const {
    load_direct<is_first>(resource(is_void), buffer_offset(position, exists), to);
  }

  // Keeps the origin's address in registers, so that each position is one multiply-add away.
  CK_DEVICE void pin_origin() { opaque(matrix_.data); }

  // For the loops that compute their own addresses, as the CPU's do.
  CK_DEVICE const AnyMatrix& matrix() const { return matrix_; }
  CK_DEVICE i64 index(i64 line, i64 k) const {
    return k_major ? matrix_.index(line, k) : matrix_.index(k, line);
  }

 private:
  CK_DEVICE BufferResource resource(bool is_empty) const {
    return {matrix_.address(matrix_.offset), is_empty};
  }

  static CK_DEVICE u32 buffer_offset(u32 position, bool exists) {
    if (!exists) return out_of_range;
    return bits_of<Element> == 4 ? position / 2 : position * u32{sizeof(Element)};
  }

  AnyMatrix matrix_;
};

template <bool k_major, class AnyMatrix>
CK_DEVICE auto strided_map(const AnyMatrix& matrix) {
  return StridedMap<AnyMatrix, k_major>(matrix);
}

// The map of a matrix whose stored rows are picked by a list of numbers, which are clamped to the
// rows that exist. The origin stays in stored row 0, so a position must reach every row.
template <class AnyMatrix, bool k_major>
class GatheredMap : public StridedMap<AnyMatrix, k_major> {
  using Stored = StridedMap<AnyMatrix, k_major>;

 public:
  // Where K is gathered, a position lacks its row. A loader adds that in each step, by `in_row`.
  static constexpr bool gathers_k = !k_major;

  CK_DEVICE GatheredMap(const Stored& stored, const i32* numbers, i32 last_row)
      : Stored(stored), numbers_(numbers), last_row_(last_row) {}

  CK_DEVICE GatheredMap moved(i64 line, i64 k) const {
    if constexpr (k_major) return {Stored::moved(0, k), numbers_ + line, last_row_};
    return {Stored::moved(line, 0), numbers_ + k, last_row_};
  }

  CK_DEVICE Stored along_line(i64 line, i64 k) const {
    static_assert(k_major);
    return Stored::moved(clamped(number(line)), k);
  }

  CK_DEVICE GatheredMap uniform() const { return {Stored::uniform(), numbers_, last_row_}; }

  template <class Offset>
  CK_DEVICE Offset position(int line, int k) const {
    if constexpr (k_major) return Stored::template position<Offset>(clamped(number(line)), k);
    return line;
  }

  // An entry of the list. It is clamped only where it is used, so nothing waits for it here.
  CK_DEVICE i32 number(i64 row) const { return load(numbers_ + row); }

  template <class Offset>
  CK_DEVICE Offset in_row(Offset position, i32 number) const {
    return position + Offset(clamped(number)) * Offset(this->matrix().row_stride);
  }

  template <int N>
  CK_DEVICE auto read(i64 line, i64 k, int count = N) const {
    return this->matrix().template read<N>(index(line, k), count);
  }

  CK_DEVICE i64 index(i64 line, i64 k) const {
    if constexpr (k_major) return Stored::index(clamped(number(line)), k);
    return Stored::index(line, clamped(number(k)));
  }

 private:
  CK_DEVICE i32 clamped(i32 number) const { return max(min(number, last_row_), 0); }

  const i32* numbers_;
  i32 last_row_;
};

// Which factor has its rows gathered: 'a', 'b' or none.
template <class Problem, class = void>
constexpr char gathered_factor = 0;
template <class Problem>
constexpr char gathered_factor<Problem, decltype(void(Problem::gathered))> = Problem::gathered;

// The maps of one product of the batch. `which` picks a matrix of a pair.
// `_plan/gemm/members.py` generates the members of `Problem` that are used here.
template <class Problem>
struct Factors {
  static constexpr bool a_k_major = !Problem::transpose_a, b_k_major = Problem::transpose_b;
  static constexpr bool gathers_a = gathered_factor<Problem> == 'a';
  static constexpr bool gathers_b = gathered_factor<Problem> == 'b';
  template <bool is_gathered, class AnyMatrix, bool k_major>
  using Map =
      Conditional<is_gathered, GatheredMap<AnyMatrix, k_major>, StridedMap<AnyMatrix, k_major>>;
  using A = Map<gathers_a, typename Problem::A, a_k_major>;
  using B = Map<gathers_b, typename Problem::B, b_k_major>;

  const Problem& problem;
  i64 batch;
  int group = 0;  // whose B is meant, if M is ragged

  CK_DEVICE A a() const { return map<gathers_a, a_k_major>(problem.a(batch)); }
  CK_DEVICE B b(int which) const {
    if constexpr (ragged_axis<Problem> == Ragged::m) {
      return B(problem.b(batch, which, group));
    } else {
      return map<gathers_b, b_k_major>(problem.b(batch, which));
    }
  }
  CK_DEVICE auto a_scales() const { return map<gathers_a, a_k_major>(problem.a_scale(batch)); }
  CK_DEVICE auto b_scales(int which) const {
    if constexpr (ragged_axis<Problem> == Ragged::m) {
      return strided_map<b_k_major>(problem.b_scale(batch, which, group));
    } else {
      return strided_map<b_k_major>(problem.b_scale(batch, which));
    }
  }
  CK_DEVICE auto b_zero_points(int which) const {
    if constexpr (ragged_axis<Problem> == Ragged::m) {
      return strided_map<b_k_major>(problem.b_zero_point(batch, which, group));
    } else {
      return strided_map<b_k_major>(problem.b_zero_point(batch, which));
    }
  }
  CK_DEVICE auto b_group_index(int which) const {
    if constexpr (ragged_axis<Problem> == Ragged::m) {
      return strided_map<b_k_major>(problem.b_index(batch, which, group));
    } else {
      return strided_map<b_k_major>(problem.b_index(batch, which));
    }
  }

 private:
  template <bool is_gathered, bool k_major, class AnyMatrix>
  CK_DEVICE Map<is_gathered, AnyMatrix, k_major> map(const AnyMatrix& matrix) const {
    if constexpr (is_gathered) {
      const auto list = problem.row_numbers(batch);
      return {strided_map<k_major>(matrix), list.address(list.offset), i32(problem.last_row)};
    } else {
      return strided_map<k_major>(matrix);
    }
  }
};

}  // namespace ck
