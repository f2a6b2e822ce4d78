// Causal attention over paged keys. A row is one query head of one token, and a task is a few rows
// that share a KV head. Softmax takes the whole row at once and keys are added in order, so a row's
// bits do not depend on how its prompt was chunked.
#include <vector>

#include "cache.h"
#include "team.h"

struct Attention {
  float* out;        // [tokens, heads, head_dim]
  const float* qkv;  // [tokens, heads + 2 kv_heads, head_dim]
  void* cache;
  const i32 *page_table, *slots, *query_starts, *key_lengths;
  i64 dtype, sequences, heads, kv_heads, head_dim, state_stride;
};

namespace {

constexpr int TASK_ROWS = std::min(12, ACCUMULATORS / PARTS);

// scores[m, 16 page...] = queries[m] . keys, for PAGES pages.
template <class T, int ROWS, int PAGES>
void score(float* scores, i64 stride, const float* queries, const HeadCache<T>& cache, i64 page,
           i64 last_page) {
  constexpr int REGS = PAGES * PARTS;
  const T *keys[PAGES], *ahead[PAGES];
  UNROLL for (int p = 0; p < PAGES; p++) {
    keys[p] = cache.keys(std::min(page + p, last_page));
    ahead[p] = page + PAGES + p <= last_page ? cache.keys(page + PAGES + p)
                                             : cache.values(std::min<i64>(p, last_page));
  }
  Vec sums[ROWS][REGS] = {};
  for (i64 d = 0; d < cache.padded; d++) {
    UNROLL for (int p = 0; p < PAGES; p++) __builtin_prefetch(ahead[p] + d * LANES, 0, 2);
    add_products(
        sums, [&](int m) { return splat(queries[d * ROWS + m]); },
        [&](int n) { return load(keys[n / PARTS] + d * LANES + n % PARTS * WIDTH); });
  }
  UNROLL for (int m = 0; m < ROWS; m++) {
    UNROLL for (int n = 0; n < REGS; n++) {
      if (cache.SCALED) sums[m][n] *= load(cache.scales(keys[n / PARTS]) + n % PARTS * WIDTH);
      store(scores + m * stride + page * LANES + n * WIDTH, sums[m][n]);
    }
  }
}

// mixed[m, d...] = weights[m] . values, for GROUPS times 16 dimensions. Unused slots are not read.
template <class T, int ROWS, int GROUPS>
void mix(float* mixed, const float* weights, i64 stride, const HeadCache<T>& cache, i64 length,
         i64 d) {
  constexpr int REGS = GROUPS * PARTS;
  const i64 last_page = (length - 1) / LANES, padded = cache.padded;
  Vec sums[ROWS][REGS] = {};
  for (i64 page = 0; page <= last_page; page++) {
    const T *values = cache.values(page) + d,
            *ahead = cache.values(std::min(page + 4, last_page)) + d;
    for (i64 j = page * LANES, end = std::min(j + LANES, length); j < end; j++) {
      UNROLL for (unsigned i = 0; i < GROUPS * LANES; i += 64 / sizeof(T))
          __builtin_prefetch(ahead + i, 0, 2);
      add_products(
          sums, [&](int m) { return splat(weights[m * stride + j]); },
          [&](int n) { return load(values + n * WIDTH); });
      values += padded, ahead += padded;
    }
  }
  UNROLL for (int m = 0; m < ROWS; m++) {
    UNROLL for (int n = 0; n < REGS; n++) store(mixed + m * padded + d + n * WIDTH, sums[m][n]);
  }
}

// Turns `length` scores into weights, zeroes the rest of the row, and returns their sum.
float soften(float* scores, i64 length, i64 size) {
  std::fill(scores + length, scores + size, -INFINITY);
  float top = maximum(size, [&](i64 i) { return load(scores + i); });
  return sum(size, [&](i64 i) {
    Vec weight = exp(load(scores + i) - top);
    store(scores + i, weight);
    return weight;
  });
}

template <class T, int ROWS>
void attend(const Attention& a, i64 sequence, i64 kv_head, i64 first_row) {
  constexpr int WIDE = groups_beside(ROWS);
  const i64 group = a.heads / a.kv_heads, dim = a.head_dim;
  const HeadCache<T> cache(a.cache, a.page_table + a.slots[sequence] * a.state_stride, kv_head,
                           a.kv_heads, dim);
  i64 tokens[ROWS], heads[ROWS], lengths[ROWS];
  for (int m = 0; m < ROWS; m++) {
    tokens[m] = a.query_starts[sequence] + (first_row + m) / group;
    heads[m] = kv_head * group + (first_row + m) % group;
    lengths[m] = a.key_lengths[sequence] - (a.query_starts[sequence + 1] - 1 - tokens[m]);
  }
  const i64 length = lengths[ROWS - 1], pages = ceil_div(length, LANES), padded = cache.padded;
  const i64 stride = (round_up(pages, 4) + 1) * LANES;  // odd, or the rows would share cache sets
  float* scores = scratch(ROWS * (stride + 2 * padded));
  float *queries = scores + ROWS * stride, *mixed = queries + ROWS * padded;

  const float scale = 1 / std::sqrt((float)dim);
  for (int m = 0; m < ROWS; m++) {
    const float* query = a.qkv + (tokens[m] * (a.heads + 2 * a.kv_heads) + heads[m]) * dim;
    for (i64 d = 0; d < padded; d++) queries[d * ROWS + m] = d < dim ? query[d] * scale : 0;
  }
  for (i64 page = 0; page < pages; page += WIDE)
    score<T, ROWS, WIDE>(scores, stride, queries, cache, page, pages - 1);
  float totals[ROWS];
  for (int m = 0; m < ROWS; m++) totals[m] = soften(scores + m * stride, lengths[m], pages * LANES);
  for (i64 j = 0; cache.SCALED && j < length; j += WIDTH) {  // the values' scales join the weights
    const Vec scales = load(cache.scales(cache.values(j / LANES)) + j % LANES);
    for (float* row = scores + j; row < queries; row += stride) store(row, load(row) * scales);
  }
  i64 d = 0;
  for (; d + WIDE * LANES <= padded; d += WIDE * LANES)
    mix<T, ROWS, WIDE>(mixed, scores, stride, cache, length, d);
  for (; d < padded; d += LANES) mix<T, ROWS, 1>(mixed, scores, stride, cache, length, d);
  for (int m = 0; m < ROWS; m++) {
    float* out = a.out + (tokens[m] * a.heads + heads[m]) * dim;
    for (i64 i = 0; i < dim; i += WIDTH)
      store(out + i, load(mixed + m * padded + i) / totals[m], dim - i);
  }
}

}  // namespace

OP(attention, Attention) {
  const i64 group = a.heads / a.kv_heads;
  auto rows_of = [&](i64 s) { return (a.query_starts[s + 1] - a.query_starts[s]) * group; };
  // With few sequences and many threads, shorter tasks keep the threads busy.
  const i64 height =
      std::clamp<i64>(a.query_starts[a.sequences] * a.heads / worker.count, 1, TASK_ROWS);
  std::vector<i64> starts(a.sequences + 1);
  for (i64 s = 0; s < a.sequences; s++)
    starts[s + 1] = starts[s] + a.kv_heads * ceil_div(rows_of(s), height);
  with_any_dtype(a.dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    worker.share(starts.back(), 1, [&](i64 task, i64) {
      i64 s = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
      i64 rows = rows_of(s), tiles = ceil_div(rows, height), tile = (task - starts[s]) % tiles;
      i64 first = rows * tile / tiles, kv_head = (task - starts[s]) / tiles;
      with_constant<TASK_ROWS>(rows * (tile + 1) / tiles - first,
                               [&](auto ROWS) { attend<T, ROWS>(a, s, kv_head, first); });
    });
  });
}
