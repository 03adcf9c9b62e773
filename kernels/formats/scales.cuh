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

// Reads a plane for a lane's two rows. In a step of one token a lane keeps the sum of only one of them, its `own`, so
// it takes that row's scales for both, and the compiler unpacks them once.
template <class Memory, bool OneRow>
struct RowReader {
  const Memory& memory;
  u32 own;

  template <int N>
  DEVICE void words(u32 offset, Words<N> (&rows)[2]) const {
    if constexpr (OneRow) {
      rows[0] = rows[1] = memory.template read<N>(offset + 4 * N * own);
    } else {
      const Words<2 * N> both = memory.template read<2 * N>(offset);
      UNROLL for (int i = 0; i < 2 * N; i++) rows[i / N].at[i % N] = both.at[i];
    }
  }
  // Each is at the bottom of its word, under other bits.
  DEVICE void halves(u32 offset, u32 (&rows)[2]) const {
    rows[0] = OneRow ? memory.read_half(offset + 2 * own) : memory.template read<1>(offset).at[0];
    rows[1] = OneRow ? rows[0] : rows[0] >> 16;
  }
  // The same for 24 bits each, from a plane of words and one of halves.
  DEVICE void triples(u32 low, u32 high, u32 (&rows)[2]) const {
    const u64 both = memory.template read<1>(low).at[0] | static_cast<u64>(memory.read_half(high)) << 32;
    UNROLL for (int half = 0; half < 2; half++) rows[half] = both >> 24 * (OneRow ? own : half);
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
  Words<1> rows[2];

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.own<Before, 8>(), rows);
  }
  DEVICE float scale(int half, int group, float worth) const { return one_of<F16>(rows[half].at[0], group) * worth; }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.scales + 2 * piece);
  }
};

// Q4_1 and Q5_1: an FP16 scale, and an FP16 offset.
struct WithOffsets : ScalesOf<32, 0, 8> {
  static constexpr bool kHasOffsets = true;
  Words<2> groups[2];

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.own<Before, 16>(), groups);
  }
  DEVICE float scale(int half, int group, float worth) const { return F16::low(groups[half].at[group]) * worth; }
  DEVICE float offset(int half, int group) const { return F16::high(groups[half].at[group]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<Words<2>>(block + at.own<Before, 16>() + 8 * half) = view<Words<2>>(from.scales + 4 * piece);
  }
};

// AWQ and GPTQ: a scale in the model's 16 bits, and a zero point.
struct WithZeros : ScalesOf<32, 0, 6> {
  static constexpr bool kHasOffsets = true;
  Words<1> rows[2];
  u32 zeros[2];  // A byte for each group.

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.own<Before, 8>(), rows);
    read.halves(at.own<Before + 8, 4>(), zeros);
  }
  DEVICE float scale(int half, int group, float worth) const { return one_of<Half>(rows[half].at[0], group) * worth; }
  DEVICE float offset(int half, int group) const {
    return -scale(half, group, 1) * field_of(zeros[half], 8 * group, 8);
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
  Words<1> rows[2];
  u32 multiples[2];  // [group][scale, offset]

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.shared<Before, 8>(), rows);
    read.triples(at.own<Before + 8, 4>(), at.own<Before + 8 + 4 * KTiles, 2>(), multiples);
  }
  DEVICE float scale(int half, int group, float worth) const { return field_of(multiples[half], 12 * group, 6, worth); }
  DEVICE float offset(int half, int group) const { return field_of(multiples[half] >> 12 * group, 6, 6); }
  DEVICE float block_scale(int half) const { return F16::low(rows[half].at[0]); }
  DEVICE float block_offset(int half) const { return F16::high(rows[half].at[0]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    if (at.k_tile == 0)
      view<u32>(block + at.shared<Before, 8>() + 4 * half) = view<u32>(from.scales + piece / KTiles * 2);
    u32 own = 0;
    UNROLL for (int i = 0; i < 4; i++) own |= from.bytes[4 * piece + i] << 6 * i;
    u32& low = view<u32>(block + at.own<Before + 8, 4>());
    low = half ? low | own << 24 : own;
    view<u16>(block + at.own<Before + 8 + 4 * KTiles, 2>()) = own >> 8;
  }
};

// Q6_K: a block has an FP16 scale, and a group's is a multiple of it, from -128 to 127.
template <int KTiles>
struct ByteMultiples : ScalesOf<16, 32, 4, 2, KTiles> {
  Words<1> multiples[2];  // A byte for each group, plus 128.
  u32 rows[2];

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.own<Before, 8>(), multiples);
    read.halves(at.shared<Before + 8 * KTiles, 4>(), rows);
  }
  DEVICE float scale(int half, int group, float worth) const {
    return field_of(multiples[half].at[0] >> group / 2 * 16, group % 2 * 8, 8, worth, 128);
  }
  DEVICE float block_scale(int half) const { return F16::low(rows[half]); }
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
  Words<1> multiples[2];  // A byte for each group.
  Words<1> rows[2];

  template <int Before, class Reader>
  DEVICE void load(const Reader& read, const Planes& at) {
    read.words(at.own<Before, 8>(), multiples);
    read.words(at.shared<Before + 8 * KTiles, 8>(), rows);
  }
  DEVICE float scale(int half, int group, float worth) const {
    const u32 word = multiples[half].at[0];
    return one_of<F16>((group % 2 ? word >> 1 : word << 7) & 0x3F803F80, group / 2) * worth;
  }
  DEVICE float block_scale(int half) const { return ptx::from_bits(rows[half].at[0]); }
  template <int Before>
  static DEVICE void store(char* block, const Planes& at, int half, const PlainRows& from, u64 piece) {
    view<u32>(block + at.own<Before, 8>() + 4 * half) = view<u32>(from.bytes + 4 * piece);
    const float whole = view<float>(from.scales + piece / KTiles * 2);
    if (at.k_tile == 0) view<float>(block + at.shared<Before + 8 * KTiles, 8>() + 4 * half) = whole * 256;
  }
};
