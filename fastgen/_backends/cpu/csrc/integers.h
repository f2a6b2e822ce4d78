// Integer products. They are exact, so every instruction set gives the same sums.
#pragma once

#include "simd.h"

using u8 = uint8_t;
using i16 = int16_t;
typedef i16 Words __attribute__((vector_size(WIDTH * 4)));
typedef u16 Pairs __attribute__((vector_size(WIDTH * 4)));
typedef u8 Bytes __attribute__((vector_size(WIDTH * 4)));

#if defined(ISA_avx512)
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(ISA_avx2)
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// The four bytes at p, in every lane.
INLINE Ints spread(const void* p) { return Ints{} + read<i32>(p); }

// 2 WIDTH signed bytes, as words.
INLINE Words load_words(const u8* p) {
#if defined(ISA_avx512)
  return (Words)_mm512_cvtepi8_epi16(read<__m256i>(p));
#elif defined(ISA_avx2)
  return (Words)_mm256_cvtepi8_epi16(read<__m128i>(p));
#else
  typedef i8 Narrow __attribute__((vector_size(WIDTH * 2)));
  return __builtin_convertvector(read<Narrow>(p), Words);
#endif
}

// WIDTH unsigned bytes, as floats.
INLINE Vec load(const u8* p) {
#if defined(ISA_avx512)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read<__m128i>(p)));
#elif defined(ISA_avx2)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)));
#else
  typedef u8 Narrow __attribute__((vector_size(WIDTH)));
  Shorts shorts = __builtin_convertvector(read<Narrow>(p), Shorts);
  return __builtin_convertvector(__builtin_convertvector(shorts, Ints), Vec);
#endif
}

// In each lane, the dot product of its two words of a and of b.
INLINE Ints dot_words(Words a, Words b) {
#if defined(X86)
  return (Ints)X86(madd_epi16, a, b);
#elif defined(ISA_neon)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  auto low = [](Words x) { return (Ints)((Bits)x << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// The same, added to `sums`. VNNI's one instruction is slow unless CHAINS other sums hide its wait.
template <int CHAINS>
INLINE Ints add_words(Ints sums, Words a, Words b) {
#if defined(ISA_avx512vnni)
  if (CHAINS >= 4) return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#endif
  return sums + dot_words(a, b);
}

// `add_codes` adds the products of codes, which are below 16, and signed bytes of x, up to 8 times
// over. `total_codes` then gives the sum for each lane's four bytes.
#if defined(ISA_avx512vnni)
using CodeSums = Ints;
INLINE Ints total_codes(CodeSums sums) { return sums; }
#else
using CodeSums = Words;  // each of 16 products, so at most 30,480
INLINE Ints total_codes(CodeSums sums) { return dot_words(sums, Words{} + 1); }
#endif

INLINE CodeSums add_codes(CodeSums sums, Bytes codes, Ints x) {
#if defined(ISA_avx512vnni)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#elif defined(X86)
  return sums + (Words)X86(maddubs_epi16, codes, x);
#elif defined(ISA_neon)
  int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
  return sums + vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#else
  return sums + ((Words)codes & 15) * ((Words)((Pairs)x << 8) >> 8) +
         ((Words)codes >> 8) * ((Words)x >> 8);
#endif
}

// The low (0) or high (1) nibble of each byte.
INLINE Bytes nibbles(Bytes packed, int which) { return (Bytes)((Pairs)packed >> 4 * which) & 15; }

// table[index] for each byte. Each 16 bytes of the register have a table of their own.
INLINE Bytes look_up(Bytes table, Bytes index) {
#if defined(X86)
  return (Bytes)X86(shuffle_epi8, table, index);
#elif defined(ISA_neon)
  return vqtbl1q_u8(table, index);
#else
  for (int i = 0; i < WIDTH * 4; i++) index[i] = table[index[i]];
  return index;
#endif
}

// Words from the first (0) or last (1) eight of each 16 low and high bytes.
INLINE Words join_bytes(Bytes low, Bytes high, int which) {
#if defined(X86)
  return (Words)(which ? X86(unpackhi_epi8, low, high) : X86(unpacklo_epi8, low, high));
#elif defined(ISA_neon)
  return (Words)(which ? vzip2q_u8(low, high) : vzip1q_u8(low, high));
#else
  Pairs words;
  for (int i = 0; i < 8; i++) words[i] = low[8 * which + i] | high[8 * which + i] << 8;
  return (Words)words;
#endif
}

// Keeps a sum as it is written. Left alone, the compiler regroups it and runs out of registers.
template <class T>
INLINE void settle(T& x) {
#if defined(X86)
  asm("" : "+v"(x));
#endif
}
