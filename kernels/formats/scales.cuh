// The scales of the formats in blocks.cuh: those of a lane's two rows, in one K-tile. A weight is
//   (code - kZero) * scale * block_scale + offset * block_offset
// as far as a format has these. Each product is exact in FP32, but for NVFP4's.
#pragma once
#include "formats/dense.cuh"

// Where a lane's pair of rows is in a block of K-tiles. The block is a run of planes, each with N bytes for every pair,
// either once or for each K-tile. `Before` counts a pair's bytes in the earlier planes, whose N are no smaller.
struct Planes {
  u32 start;
  u32 pairs;
  u32 k_tile;
  u32 pair;

  template <int Before, int N>
  DEVICE u32 shared() const {
    return start + pairs * Before + pair * N;
  }
  template <int Before, int N>
  DEVICE u32 own() const {
    return start + pairs * (Before + k_tile * N) + pair * N;
  }
};

// The bits of a word from `shift`, up to bit 22, less `zero` and times `worth`, which is a power of two. Set into the
// mantissa of a float they need no conversion, which is slow.
DEVICE float field_of(u32 word, int shift, int bits, float worth = 1, int zero = 0) {
  const float base = (1 << (23 - shift)) * worth;
  return ptx::from_bits(ptx::mask_and_set(word, low_bits(bits) << shift, ptx::bits(base))) - (base + zero * worth);
}
template <class Float>
DEVICE float one_of(u32 pair, int which) {
  return which ? Float::high(pair) : Float::low(pair);
}

// Each has these, or its own in their place. `store` takes the first row before the second, and `piece` counts the
// K-tiles of all rows before this one.
template <int Group, int Zero, int OwnBytes, int SharedBytes = 0, int KTiles = 1>
struct ScalesOf {
  static constexpr int kGroup = Group;    // Columns that share a scale.
  static constexpr int kKTiles = KTiles;  // In a block.
  static constexpr int kZero = Zero;
  static constexpr int kBytes = KTiles * OwnBytes + SharedBytes;  // Of a row, in a block.
  static constexpr bool kHasOffsets = false, kTwoLevels = SharedBytes > 0;

  DEVICE float offset(int, int) const { return 0; }
  DEVICE float block_scale(int) const { return 1; }
  DEVICE float block_offset(int) const { return 1; }
};

// Q4_0, Q5_0 and Q8_0: an FP16 scale.
template <int Zero>
struct Symmetric : ScalesOf<32, Zero, 4> {
  Words<2> rows;

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    rows = memory.template read<2>(at.own<Before, 8>());
  }
  DEVICE float scale(int half, int group, float worth) const { return one_of<F16>(rows.at[half], group) * worth; }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.scales + 2 * piece);
  }
};

// Q4_1 and Q5_1: an FP16 scale, and an FP16 offset.
struct WithOffsets : ScalesOf<32, 0, 8> {
  static constexpr bool kHasOffsets = true;
  Words<4> groups;  // [half][group]

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    groups = memory.template read<4>(at.own<Before, 16>());
  }
  DEVICE float scale(int half, int group, float worth) const { return F16::low(groups.at[2 * half + group]) * worth; }
  DEVICE float offset(int half, int group) const { return F16::high(groups.at[2 * half + group]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<Words<2>>(block + at.own<Before, 16>() + 8 * half) = view<Words<2>>(from.scales + 4 * piece);
  }
};

// AWQ and GPTQ: a scale in the model's 16 bits, and a zero point.
struct WithZeros : ScalesOf<32, 0, 6> {
  static constexpr bool kHasOffsets = true;
  Words<2> rows;
  u32 zeros;  // [half][group]

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    rows = memory.template read<2>(at.own<Before, 8>());
    zeros = memory.template read<1>(at.own<Before + 8, 4>()).at[0];
  }
  DEVICE float scale(int half, int group, float worth) const { return one_of<Half>(rows.at[half], group) * worth; }
  DEVICE float offset(int half, int group) const {
    return -scale(half, group, 1) * field_of(zeros >> 16 * half, 8 * group, 8);
  }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.scales + 2 * piece);
    view<u16>(block + at.own<Before + 8, 4>() + 2 * half) = view<u16>(from.bytes + 2 * piece);
  }
};

// Q4_K and Q5_K: a block has an FP16 scale and offset, and a group's are 6-bit multiples of them.
template <int KTiles>
struct SixBitMultiples : ScalesOf<32, 0, 3, 4, KTiles> {
  static constexpr bool kHasOffsets = true;
  Words<2> rows;
  u32 low, high;  // 48 bits: [half][group][scale, offset]

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    rows = memory.template read<2>(at.shared<Before, 8>());
    low = memory.template read<1>(at.own<Before + 8, 4>()).at[0];
    high = memory.read_half(at.own<Before + 8 + 4 * KTiles, 2>());
  }
  DEVICE float scale(int half, int group, float worth) const { return multiple(4 * half + 2 * group, worth); }
  DEVICE float offset(int half, int group) const { return multiple(4 * half + 2 * group + 1, 1); }
  DEVICE float block_scale(int half) const { return F16::low(rows.at[half]); }
  DEVICE float block_offset(int half) const { return F16::high(rows.at[half]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    if (at.k_tile == 0) view<u32>(block + at.shared<Before, 8>() + 4 * half) = view<u32>(from.scales + piece / KTiles * 2);
    u32 own = 0;
    UNROLL for (int i = 0; i < 4; i++) own |= from.bytes[4 * piece + i] << 6 * i;
    u32& low = view<u32>(block + at.own<Before + 8, 4>());
    low = half ? low | own << 24 : own;
    view<u16>(block + at.own<Before + 8 + 4 * KTiles, 2>()) = own >> 8;
  }

 private:
  DEVICE float multiple(int index, float worth) const {
    if (index >= 6) return field_of(high, 6 * index - 32, 6, worth);
    return field_of(index < 3 ? low : low >> 18 | high << 14, index % 3 * 6, 6, worth);
  }
};

// Q6_K: a block has an FP16 scale, and a group's is a multiple of it, from -128 to 127.
template <int KTiles>
struct ByteMultiples : ScalesOf<16, 32, 4, 2, KTiles> {
  Words<2> multiples;  // [half][group], plus 128.
  u32 rows;

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    multiples = memory.template read<2>(at.own<Before, 8>());
    rows = memory.template read<1>(at.shared<Before + 8 * KTiles, 4>()).at[0];
  }
  DEVICE float scale(int half, int group, float worth) const {
    return field_of(multiples.at[half] >> group / 2 * 16, group % 2 * 8, 8, worth, 128);
  }
  DEVICE float block_scale(int half) const { return one_of<F16>(rows, half); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.bytes + 4 * piece) ^ 0x80808080;
    if (at.k_tile == 0) view<u16>(block + at.shared<Before + 8 * KTiles, 4>() + 2 * half) = from.scales[piece / KTiles];
  }
};

// NVFP4: a block has its tensor's FP32 scale, and a group has a positive E4M3 multiple of it. At the top of an FP16,
// those bits make its value over 256.
template <int KTiles>
struct FloatMultiples : ScalesOf<16, 0, 4, 4, KTiles> {
  Words<2> multiples;  // [half][group]
  Words<2> rows;

  template <int Before, class Memory>
  DEVICE void load(const Memory& memory, const Planes& at) {
    multiples = memory.template read<2>(at.own<Before, 8>());
    rows = memory.template read<2>(at.shared<Before + 8 * KTiles, 8>());
  }
  DEVICE float scale(int half, int group, float worth) const {
    const u32 word = multiples.at[half];
    return one_of<F16>((group % 2 ? word >> 1 : word << 7) & 0x3F803F80, group / 2) * worth;
  }
  DEVICE float block_scale(int half) const { return ptx::from_bits(rows.at[half]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.bytes + 4 * piece);
    const float whole = view<float>(from.scales + piece / KTiles * 2);
    if (at.k_tile == 0) view<float>(block + at.shared<Before + 8 * KTiles, 8>() + 4 * half) = whole * 256;
  }
};
