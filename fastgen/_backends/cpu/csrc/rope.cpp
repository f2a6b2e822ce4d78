// Rotates queries and keys in place, and writes keys and values to their pages.
#include "cache.h"
#include "team.h"

struct RopeCache {
  float* qkv;  // [tokens, heads + 2 kv_heads, head_dim]
  void* cache;
  const float* angles;  // [positions, head_dim]: cosines, then sines
  const i32 *page_table, *slots, *positions;
  i64 dtype, tokens, heads, kv_heads, head_dim, state_stride;
};

static void rotate(float* x, const float* angles, i64 half) {
  for (i64 i = 0; i < half; i += WIDTH) {
    i64 n = half - i;
    Vec cos = load(angles + i, n), sin = load(angles + half + i, n);
    Vec low = load(x + i, n), high = load(x + half + i, n);
    store(x + i, low * cos - high * sin, n);
    store(x + half + i, high * cos + low * sin, n);
  }
}

static float int8_scale(const float* x, i64 n) {
  return std::max(maximum(n, [&](i64 i) { return magnitude(load(x + i, n - i)); }), 1e-30f) / 127;
}

template <class T>
static void rope_token(const RopeCache& a, i64 token) {
  const i64 dim = a.head_dim, position = a.positions[token];
  const i64 page = position / LANES, lane = position % LANES;
  float* qkv = a.qkv + token * (a.heads + 2 * a.kv_heads) * dim;
  for (i64 head = 0; head < a.heads + a.kv_heads; head++) {
    rotate(qkv + head * dim, a.angles + position * dim, dim / 2);
  }
  for (i64 head = 0; head < a.kv_heads; head++) {
    HeadCache<T> cache(a.cache, a.page_table + a.slots[token] * a.state_stride, head, a.kv_heads,
                       dim);
    const float *key = qkv + (a.heads + head) * dim, *value = key + a.kv_heads * dim;
    T *keys = cache.keys(page) + lane, *values = cache.values(page) + lane * cache.padded;
    float key_gain = 1, value_gain = 1;
    if constexpr (HeadCache<T>::SCALED) {
      key_gain = 1 / (cache.scales(cache.keys(page))[lane] = int8_scale(key, dim));
      value_gain = 1 / (cache.scales(cache.values(page))[lane] = int8_scale(value, dim));
    }
    for (i64 d = 0; d < cache.padded; d += WIDTH) {
      T narrow[WIDTH];
      store(narrow, load(key + d, dim - d) * key_gain);
      for (int i = 0; i < WIDTH; i++) keys[(d + i) * LANES] = narrow[i];
      store(values + d, load(value + d, dim - d) * value_gain);
    }
  }
}

OP(rope_cache, RopeCache) {
  with_cache_dtype(a.dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    // A page's worth at a time: neighbouring tokens write to the same cache lines.
    worker.share(a.tokens, LANES, [&](i64 begin, i64 end) {
      for (i64 token = begin; token < end; token++) rope_token<T>(a, token);
    });
  });
}
