// One layer of the KV cache: [pages, kv_heads, 2, 16 * padded head size]. A page's keys are stored
// dimension by dimension, so one load scores 16 tokens; its values are stored token by token.
// In int8, each of the two is followed by a float32 scale for each of the 16 tokens.
#pragma once

#include "simd.h"

template <class T>
struct HeadCache {
  static constexpr bool SCALED = std::is_same_v<T, i8>;
  T* base;
  const i32* pages;  // the sequence's page table
  i64 padded, half, page_stride;

  HeadCache(void* cache, const i32* pages, i64 head, i64 kv_heads, i64 head_dim)
      : pages(pages), padded(round_up(head_dim, LANES)) {
    half = LANES * (padded + SCALED * sizeof(float));
    base = (T*)cache + head * 2 * half;
    page_stride = kv_heads * 2 * half;
  }
  T* keys(i64 page) const { return base + pages[page] * page_stride; }
  T* values(i64 page) const { return keys(page) + half; }
  float* scales(const T* keys_or_values) const { return (float*)(keys_or_values + LANES * padded); }
};

// Calls f with a null pointer of the cache's type, which is never bfloat16.
template <class F>
INLINE void with_cache_dtype(i64 dtype, F f) {
  if (dtype == 0) f((float*)nullptr);
  else if (dtype == 1) f((Half*)nullptr);
  else f((i8*)nullptr);
}
