// Attention of a tile of rows to one part of the keys: scores, a softmax, and the mix of values.
#pragma once

#include "cache.h"

namespace {

constexpr i64 PART_KEYS = 256, PART_PAGES = PART_KEYS / LANES;  // as in ops.py
constexpr i64 STRIDE = PART_KEYS + LANES;  // of scores: odd, or the rows would share cache sets

// What the cache's numbers are multiplied by, and how many of those fill a lane.
template <class T>
using Operand = std::conditional_t<HeadCache<T>::PAIRED, i16, float>;
template <class T>
constexpr int STEP = 4 / sizeof(Operand<T>);

// Until `total` reads them, an int16 cache's operands and sums are integers in a Vec's bits.
template <class T>
INLINE Vec operands(const T* p) {
  if constexpr (HeadCache<T>::PAIRED) return read<Vec>(p);
  else return load(p);
}
template <class T>
INLINE Vec add(Vec a, Vec b, Vec sums) {
  if constexpr (HeadCache<T>::PAIRED) return (Vec)add_words<4>((Ints)sums, (Words)a, (Words)b);
  else return mul_add(a, b, sums);
}
template <class T>
INLINE Vec total(Vec sums, float scale) {
  return HeadCache<T>::PAIRED ? __builtin_convertvector((Ints)sums, Vec) * scale : sums;
}

template <class T, int ROWS>
struct Queries {
  Operand<T>* values;  // [dimensions / 16, ROWS, 16]
  float scales[ROWS];

  void set(int m, const float* query, i64 dim) {
    float gain = 1 / std::sqrt((float)dim);
    if (HeadCache<T>::PAIRED) {
      const float step = word_scale(query, dim);
      scales[m] = gain * step, gain = 1 / step;
    }
    for (i64 d = 0; d < round_up(dim, LANES); d += WIDTH) {
      store(values + (d / LANES * ROWS + m) * LANES + d % LANES, load(query + d, dim - d) * gain);
    }
  }
};

// scores[m, 16 page...] = queries[m] . keys, for PAGES pages.
template <class T, int ROWS, int PAGES>
void score(float* scores, const Queries<T, ROWS>& queries, const HeadCache<T>& cache, i64 page,
           i64 last_page) {
  constexpr int REGS = PAGES * PARTS;
  const T *keys[PAGES], *ahead[PAGES];
  UNROLL for (int p = 0; p < PAGES; p++) {
    keys[p] = cache.keys(std::min(page + p, last_page));
    ahead[p] = page + PAGES + p <= last_page ? cache.keys(page + PAGES + p)
                                             : cache.values(std::min<i64>(p, last_page));
    if (cache.SCALED) __builtin_prefetch(cache.scales(ahead[p]), 0, 2);
  }
  Vec sums[ROWS][REGS] = {};
  const Operand<T>* x = queries.values;
  for (i64 d = 0; d < cache.padded; x += (ROWS - 1) * LANES) {
    for (const i64 stop = d + LANES; d < stop; d += STEP<T>, x += STEP<T>) {
      UNROLL for (int p = 0; p < PAGES; p++) __builtin_prefetch(ahead[p] + d * LANES, 0, 2);
      add_products<add<T>>(
          sums, [&](int m) { return (Vec)spread(x + m * LANES); },
          [&](int n) {
            return operands(keys[n / PARTS] + d * LANES + n % PARTS * WIDTH * STEP<T>);
          });
    }
  }
  UNROLL for (int m = 0; m < ROWS; m++) {
    UNROLL for (int n = 0; n < REGS; n++) {
      Vec dot = total<T>(sums[m][n], queries.scales[m]);
      if (cache.SCALED) dot *= load(cache.scales(keys[n / PARTS]) + n % PARTS * WIDTH);
      store(scores + m * STRIDE + page * LANES + n * WIDTH, dot);
    }
  }
}

// out[m, d...] = weights[m] . values, for GROUPS times 16 dimensions. Unused slots are not read,
// but for the second of a pair, whose weight is 0. The sequence goes on to `final_page`, so the
// next part's first keys can be fetched meanwhile.
template <class T, int ROWS, int GROUPS>
void mix(float* out, const float* weights, const float* scales, const HeadCache<T>& cache,
         i64 length, i64 final_page, i64 d) {
  constexpr int REGS = GROUPS * PARTS;
  const i64 last_page = (length - 1) / LANES, padded = cache.padded;
  Vec sums[ROWS][REGS] = {};
  for (i64 page = 0; page <= last_page; page++) {
    const i64 later = std::min(page + 4, final_page);
    const T *values = cache.values(page) + d * STEP<T>,
            *ahead = (later <= last_page ? cache.values(later) : cache.keys(later)) + d * STEP<T>;
    for (i64 j = page * LANES, end = std::min(j + LANES, length); j < end; j += STEP<T>) {
      UNROLL for (unsigned i = 0; i < GROUPS * LANES * STEP<T>; i += 64 / sizeof(T))
          __builtin_prefetch(ahead + i, 0, 2);
      add_products<add<T>>(
          sums, [&](int m) { return (Vec)spread((const Operand<T>*)(weights + m * STRIDE) + j); },
          [&](int n) { return operands(values + n * WIDTH * STEP<T>); });
      values += padded * STEP<T>, ahead += padded * STEP<T>;
    }
  }
  UNROLL for (int m = 0; m < ROWS; m++) {
    UNROLL for (int n = 0; n < REGS; n++) {
      store(out + m * (padded + LANES) + d + n * WIDTH, total<T>(sums[m][n], scales[m]));
    }
  }
}

// Turns `length` scores into weights, zeroes the rest of the row, and gives their top and their
// sum.
void softmax(float* scores, i64 length, i64 size, float* top_and_total) {
  if (length <= 0) return (void)std::fill_n(scores, size, 0.f);
  std::fill(scores + std::min(length, size), scores + size, -INFINITY);
  const float top = top_and_total[0] = maximum(size, [&](i64 i) { return load(scores + i); });
  top_and_total[1] = sum(size, [&](i64 i) {
    Vec weight = exp(load(scores + i) - top);
    store(scores + i, weight);
    return weight;
  });
}

// Multiplies weights by their values' scales. For int16 it then rounds them in place, and gives
// their step.
template <class T>
float scale_weights(float* weights, const float* scales, i64 size) {
  Vec tops = splat(1e-30f);
  const float all = sum(size, [&](i64 i) {
    const Vec weight = load(weights + i) * load(scales + i);
    store(weights + i, weight);
    tops = larger(weight, tops);
    return weight;
  });
  if (!HeadCache<T>::PAIRED) return 1;
  const float top = fold(tops, [](Vec a, Vec b) { return larger(a, b); });
  const float step = std::max(all / WEIGHTS_LIMIT, top / WORD_LIMIT), gain = 1 / step;
  for (i64 i = 0; i < size; i += WIDTH) store((i16*)weights + i, load(weights + i) * gain);
  return step;
}

// One part for all rows. Row m sees `lengths[m]` keys from the start of the sequence.
template <class T, int ROWS>
void attend_part(float* out, const Queries<T, ROWS>& queries, HeadCache<T> cache,
                 const i64* lengths, i64 part) {
  constexpr int WIDE = groups_beside(ROWS);
  const i64 first = part * PART_KEYS, left = *std::max_element(lengths, lengths + ROWS) - first;
  const i64 length = std::min(left, PART_KEYS), pages = ceil_div(length, LANES);
  const i64 padded = cache.padded, final_page = (left - 1) / LANES, size = pages * LANES;
  cache.pages += part * PART_PAGES;
  alignas(64) float scores[ROWS * STRIDE], value_scales[PART_KEYS], steps[ROWS];
  for (i64 page = 0; cache.SCALED && page < pages; page++)
    __builtin_prefetch(cache.scales(cache.values(page)), 0, 2);
  for (i64 page = 0; page < pages; page += WIDE)
    score<T, ROWS, WIDE>(scores, queries, cache, page, pages - 1);
  for (int m = 0; m < ROWS; m++) {
    softmax(scores + m * STRIDE, lengths[m] - first, size, out + m * (padded + LANES) + padded);
  }
  if constexpr (HeadCache<T>::SCALED) {
    for (i64 j = 0; j < size; j += WIDTH) {
      const Vec scales = load(cache.scales(cache.values(j / LANES)) + j % LANES);
      store(value_scales + j, (Ints)lane_numbers() < (i32)(length - j) ? scales : Vec{});
    }
    for (int m = 0; m < ROWS; m++)
      steps[m] = scale_weights<T>(scores + m * STRIDE, value_scales, size);
  }
  i64 d = 0;
  for (; d + WIDE * LANES <= padded; d += WIDE * LANES)
    mix<T, ROWS, WIDE>(out, scores, steps, cache, length, final_page, d);
  for (; d < padded; d += LANES) mix<T, ROWS, 1>(out, scores, steps, cache, length, final_page, d);
}

}  // namespace
