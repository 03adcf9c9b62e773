// Formats whose groups are narrower than a K-tile: ggml's types, 4 bits in groups of 32, and NVFP4. Each is a kind of
// codes and a kind of scales. As in grouped.cuh, a lane has two neighbouring rows, and scales are applied to the sums.
//
// An MMA keeps apart the sums of its operand's even and odd words, its two *sides*. Here each side's columns are all of
// one group, so that narrow groups need no more MMAs than wide ones.
#pragma once
#include "formats/codes.cuh"
#include "formats/scales.cuh"

template <class CodesKind, class ScalesKind>
struct Blocks {
  using Codes = CodesKind;
  using Scales = ScalesKind;
  static constexpr int kParts = 2;
  static constexpr bool kScaled = true;
  static constexpr int kSideGroup = Scales::kGroup;
  static constexpr int kPartsPerScale = kSideGroup / 16;
  static constexpr int kScaleWords = sizeof(Scales) / 4;
  static constexpr int kUnitExponent = Codes::kUnitExponent;
  u32 codes[Codes::kBits];
  Scales scales;

  static DEVICE constexpr int halves_for(int) { return 2; }
  // On average: a block of K-tiles is one piece, of a multiple of 16 bytes.
  static DEVICE constexpr u32 k_tile_bytes(int rows) {
    return ((pairs_of(rows) * (kCodeBytes + 2 * Scales::kBytes) + 15) & ~15u) / kKTiles;
  }
  static DEVICE int row(int lane, int half) { return lane / 4 * 2 + half; }
  // A lane has four columns from here, on this side of a part's operand.
  static DEVICE int column(int lane, int part, int side) {
    return kSideGroup == 32 ? 32 * side + lane % 4 * 8 + 4 * part : 32 * part + 16 * side + lane % 4 * 4;
  }
  static DEVICE constexpr int group(int part, int side) { return kSideGroup == 32 ? side : 2 * part + side; }

  // With one row's scales, the sums are right only for half number lane % 2.
  template <int, bool OneRow = false, class Memory>
  DEVICE void load(const Memory& memory, u32 k_tile, int rows, int lane, u32 index) {
    const Planes at = planes(k_tile, rows, lane, index);
    const Words<4> first = memory.template read<4>(at.own<0, 64>() + lane % 4 * 16);
    UNROLL for (int i = 0; i < 4; i++) codes[i] = first.at[i];
    if constexpr (kMore > 0) {
      const Words<kMore> more = memory.template read<kMore>(more_at(at, lane));
      UNROLL for (int i = 0; i < kMore; i++) codes[4 + i] = more.at[i];
    }
    scales.template load<kCodeBytes>(RowReader<Memory, OneRow>{memory, lane % 2u}, at);
  }
  DEVICE Words<4> operand(int half, int part) const {
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) pairs.at[i] = Codes::operand(codes, 8 * half + 4 * part + i);
    return pairs;
  }
  DEVICE Words<4> weights(int half, int part) const {
    Words<4> pairs;
    UNROLL for (int i = 0; i < 4; i++) {
      const int own_part = kSideGroup == 32 ? i % 2 : part, side = kSideGroup == 32 ? part : i % 2;
      const int pair = 8 * half + 4 * own_part + i / 2 * 2 + side;
      const float scale = scales.scale(half, group(own_part, side), 1) * scales.block_scale(half);
      const float offset = scales.offset(half, group(own_part, side)) * scales.block_offset(half);
      const auto weight = [&](int which) {
        const float code = Codes::value(Codes::operand(codes, pair), pair, which, Scales::kZero);
        return Scales::kHasOffsets ? fmaf(code, scale, offset) : code * scale;
      };
      pairs.at[i] = Half::pack(weight(0), weight(1));
    }
    return pairs;
  }

  // Both rows' codes share words, so the second joins the first.
  static DEVICE void store(char* k_tile, int rows, int lane, int half, const PlainRows& from, u64 piece) {
    const u32 index = piece % kKTiles;
    char* block = k_tile - index * k_tile_bytes(rows);
    const Planes at = {0, pairs_of(rows), index, static_cast<u32>(lane) / 4};
    u32 words[Codes::kBits] = {};
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 bytes = view<u16>(from.values + piece * 64 + column(lane, i / 4, i % 2) + i / 2 % 2 * 2);
      Codes::put(words, 8 * half + i, apart(bytes));
    }
    UNROLL for (int i = 0; i < Codes::kBits; i++) {
      u32& word = view<u32>(block + (i < 4 ? at.own<0, 64>() + lane % 4 * 16 : more_at(at, lane)) + i % 4 * 4);
      word = half ? word | words[i] : words[i];
    }
    if (lane % 4 == 0) Scales::template store<kCodeBytes>(block, at, half, from, piece);
  }

 private:
  static constexpr int kKTiles = Scales::kKTiles;
  static constexpr int kMore = Codes::kBits - 4;                  // A lane's words of codes, past the first four.
  static constexpr int kCodeBytes = kKTiles * 16 * Codes::kBits;  // Of a pair of rows, in a block.

  static DEVICE constexpr u32 pairs_of(u32 rows) { return (rows + 1) / 2; }
  static DEVICE Planes planes(u32 k_tile, int rows, u32 lane, u32 index) {
    return {k_tile - index % kKTiles * k_tile_bytes(rows), pairs_of(rows), index % kKTiles, lane / 4};
  }
  static DEVICE u32 more_at(const Planes& at, int lane) {
    return at.own<64 * kKTiles, 16 * kMore>() + lane % 4 * 4 * kMore;
  }
};

using Int4G32 = Blocks<IntegerCodes<4>, WithZeros>;
using Q40 = Blocks<IntegerCodes<4>, Symmetric<8>>;
using Q41 = Blocks<IntegerCodes<4>, WithOffsets>;
using Q50 = Blocks<IntegerCodes<5>, Symmetric<16>>;
using Q51 = Blocks<IntegerCodes<5>, WithOffsets>;
using Q80 = Blocks<IntegerCodes<8>, Symmetric<128>>;
using Q4K = Blocks<IntegerCodes<4>, SixBitMultiples<4>>;
using Q5K = Blocks<IntegerCodes<5>, SixBitMultiples<4>>;
using Q6K = Blocks<IntegerCodes<6>, ByteMultiples<4>>;
using Nvfp4 = Blocks<E2m1Codes, FloatMultiples<4>>;
using Q4KShort = Blocks<IntegerCodes<4>, SixBitMultiples<1>>;
using Q5KShort = Blocks<IntegerCodes<5>, SixBitMultiples<1>>;
using Q6KShort = Blocks<IntegerCodes<6>, ByteMultiples<1>>;
using Nvfp4Short = Blocks<E2m1Codes, FloatMultiples<1>>;
