// mma.m16n8k16 for a whole warp at once, in loops that the compiler turns into vector instructions.
#pragma once
#include <cstring>
#include <type_traits>

namespace emulator {

// Each register of the instruction for all 32 lanes, by `place`: a column's eight rows then lie side by side.
struct alignas(32) Fragments {
  unsigned a[4][32], b[2][32];
  float c[4][32];
};
inline int place(unsigned lane) { return lane % 4 * 8 + lane / 4; }

template <bool Bf16>
float widen(unsigned half) {
  unsigned bits = half << 16;
  if (!Bf16) {
    const int exponent = half & 0x7C00;
    const float subnormal = static_cast<int>(half & 0x3FF) * 0x1p-24f;
    const unsigned normal = ((half & 0x7FFF) << 13) + (exponent == 0x7C00 ? 224 << 23 : 112 << 23);
    const unsigned is_normal = -(exponent != 0);
    bits = (bits & 1u << 31) | (normal & is_normal) | (__builtin_bit_cast(unsigned, subnormal) & ~is_normal);
  }
  return __builtin_bit_cast(float, bits);
}

// Sums are floats, in the order of k. BF16's products are made as doubles, since subnormal floats are slow.
template <bool Bf16>
void multiply(Fragments& fragments) {
  using Factor = std::conditional_t<Bf16, double, float>;
  alignas(32) Factor a[2][4][32], b[2][2][32];
  for (int side = 0; side < 2; side++) {
    for (int i = 0; i < 4; i++) {
      for (int at = 0; at < 32; at++) a[side][i][at] = widen<Bf16>(fragments.a[i][at] >> 16 * side);
    }
    for (int i = 0; i < 2; i++) {
      for (int at = 0; at < 32; at++) b[side][i][at] = widen<Bf16>(fragments.b[i][at] >> 16 * side);
    }
  }
  constexpr int kRows = 32 / sizeof(Factor);  // In a vector.
  typedef Factor Factors __attribute__((vector_size(32)));
  typedef float Sums __attribute__((vector_size(kRows * sizeof(float))));
  for (int row = 0; row < 16; row += kRows) {
    const auto in_c = [&](int column) { return &fragments.c[row / 8 * 2 + column % 2][column / 2 * 8 + row % 8]; };
    Sums sums[8];
    for (int column = 0; column < 8; column++) std::memcpy(&sums[column], in_c(column), sizeof(Sums));
    for (unsigned k = 0; k < 16; k++) {
      Factors rows;
      std::memcpy(&rows, &a[k % 2][k / 8 * 2 + row / 8][k % 8 / 2 * 8 + row % 8], sizeof rows);
      const Factor* columns = &b[k % 2][k / 8][k % 8 / 2 * 8];
      for (int column = 0; column < 8; column++) sums[column] += __builtin_convertvector(rows * columns[column], Sums);
    }
    for (int column = 0; column < 8; column++) std::memcpy(in_c(column), &sums[column], sizeof(Sums));
  }
}

}  // namespace emulator
