// Products with quantized weights, in integers. Each group of a row's inputs is rounded first: to
// 8 bits for int4 weights, and to 16 for int8 and nf4. A group's sum is exact, and groups are
// scaled and added in order, so no choice of tile, block or thread can change an output's bits.
//
// Codes, scales and zeros each lie in panels of 16 outputs. A panel interleaves its outputs' codes
// four bytes at a time, or two in int8.
#include "integers.h"
#include "product.h"

namespace {

constexpr i64 BLOCK_ROWS = 64;      // a task's sums stay in L1
constexpr i64 AHEAD_BYTES = 2048;  // of each panel, prefetched
constexpr int TILE_ROWS = std::min(12, ACCUMULATORS / PARTS);

// A row's inputs for one group are `scale` times `values`, which are in the order that the scheme
// unpacks its codes. `total` is their sum.
template <class Scheme>
struct Inputs {
  typename Scheme::Value values[Scheme::GROUP];
  float scale, total;
};

// One group of one panel.
struct Group {
  const u8* codes;
  const void* scales;
  const u8* zeros;
};

struct Int4 {
  using Value = i8;
  using Scale = Half;
  static constexpr int GROUP = 32, BYTES = GROUP * LANES / 2, LARGEST = 127;
  static constexpr int ORDER[8] = {0, 2, 4, 6, 1, 3, 5, 7};

  // The codes stay in registers while the rows pass. A word sums 16 products, at most 30,480.
  static INLINE void add(float* sums, const Group& group, const Inputs<Int4>* x, i64 rows) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      Bytes codes[8];
      UNROLL for (int i = 0; i < 8; i++) {
        codes[i] = nibbles(read<Bytes>(group.codes + (i / 2 * PARTS + part) * WIDTH * 4), i % 2);
      }
      const Vec scale = load((const Half*)group.scales + part * WIDTH);
      const Vec zero = load(group.zeros + part * WIDTH) * -0.125f;  // ZERO_STEPS in packed.py
      float* to = sums + part * WIDTH;
      for (const Inputs<Int4>* row = x; row < x + rows; row++, to += COLUMNS) {
        Words words = dot_codes(codes[0], spread(row->values));
        UNROLL for (int i = 1; i < 8; i++) {
          words += dot_codes(codes[i], spread(row->values + 4 * i));
          settle(words);
        }
        Vec dot = __builtin_convertvector(dot_words(words, Words{} + 1), Vec);
        Vec shifted = mul_add(dot, splat(row->scale), zero * row->total);
        store(to, mul_add(shifted, scale, load(to)));
      }
    }
  }
};

// A scheme whose weights are widened to words, a pair of inputs to a lane.
template <class Scheme>
struct Wide {
  using Value = i16;
  static constexpr int GROUP = 64, LARGEST = 32767;

  template <int ROWS, class W>
  static INLINE void tile(float* sums, W weights, const Vec* scales, const Inputs<Scheme>* x) {
    Ints dots[ROWS][PARTS] = {};
    _Pragma("GCC unroll 4") for (int pair = 0; pair < GROUP / 2; pair++) {
      Words columns[PARTS];
      UNROLL for (int n = 0; n < PARTS; n++) columns[n] = weights(pair * PARTS + n);
      UNROLL for (int m = 0; m < ROWS; m++) {
        Words inputs = (Words)spread(x[m].values + 2 * pair);
        UNROLL for (int n = 0; n < PARTS; n++) {
          dots[m][n] += dot_words(columns[n], inputs);
          settle(dots[m][n]);
        }
      }
    }
    UNROLL for (int m = 0; m < ROWS; m++) {
      UNROLL for (int n = 0; n < PARTS; n++) {
        float* to = sums + m * COLUMNS + n * WIDTH;
        Vec dot = __builtin_convertvector(dots[m][n], Vec);
        store(to, mul_add(dot * x[m].scale, scales[n], load(to)));
      }
    }
  }

  template <class W>
  static INLINE void tiles(float* sums, W weights, const Vec* scales, const Inputs<Scheme>* x,
                           i64 rows) {
    for (i64 m = 0; m < rows; m += TILE_ROWS) {
      with_constant<TILE_ROWS>(std::min<i64>(rows - m, TILE_ROWS), [&](auto ROWS) {
        tile<ROWS>(sums + m * COLUMNS, weights, scales, x + m);
      });
    }
  }
};

struct Int8 : Wide<Int8> {
  using Scale = Half;
  static constexpr int BYTES = GROUP * LANES;
  static constexpr int ORDER[8] = {0, 1, 2, 3, 4, 5, 6, 7};

  static INLINE void add(float* sums, const Group& group, const Inputs<Int8>* x, i64 rows) {
    Vec scales[PARTS];
    UNROLL for (int n = 0; n < PARTS; n++) scales[n] = load((const Half*)group.scales + n * WIDTH);
    auto weights = [codes = group.codes](int i) { return load_words(codes + i * WIDTH * 2); };
    tiles(sums, weights, scales, x, rows);
  }
};

// NF4_LEVELS of packed.py, times 1023: a sum of 64 products then fits 32 bits.
struct Levels {
  u8 low[64] = {}, high[64] = {};
  constexpr Levels() {
    constexpr i16 levels[] = {-1023, -712, -537, -404, -291, -189, -93, 0,
                              81,    165,  252,  346,  451,  576,  740, 1023};
    for (int i = 0; i < 64; i++) low[i] = (u16)levels[i % 16], high[i] = (u16)levels[i % 16] >> 8;
  }
};

struct Nf4 : Wide<Nf4> {
  using Scale = float;
  static constexpr int BYTES = GROUP * LANES / 2;
  static constexpr int ORDER[8] = {0, 4, 2, 6, 1, 5, 3, 7};
  static constexpr Levels LEVELS{};

  static INLINE void add(float* sums, const Group& group, const Inputs<Nf4>* x, i64 rows) {
    Words wide[GROUP / 2 * PARTS];
    for (int i = 0; i < GROUP / 8; i++) {
      UNROLL for (int j = 0; j < 2 * PARTS; j++) {
        const int n = j / 2, half = j % 2;
        Bytes codes = nibbles(read<Bytes>(group.codes + (i * PARTS + n) * WIDTH * 4), half);
        Pairs low = (Pairs)look_up(read<Bytes>(LEVELS.low), codes);
        Pairs high = (Pairs)look_up(read<Bytes>(LEVELS.high), codes);
        wide[(4 * i + 2 * half) * PARTS + n] = (Words)((low & 0xff) | high << 8);
        wide[(4 * i + 2 * half + 1) * PARTS + n] = (Words)(low >> 8 | (high & 0xff00));
      }
    }
    Vec scales[PARTS];
    UNROLL for (int n = 0; n < PARTS; n++) {
      scales[n] = load((const float*)group.scales + n * WIDTH) * (1.f / 1023);
    }
    tiles(sums, [&](int i) { return wide[i]; }, scales, x, rows);
  }
};

// Calls f with the scheme that a number stands for (SCHEMES in matrices.py).
template <class F>
INLINE void with_scheme(i64 scheme, F f) {
  if (scheme == 0) f(Int8());
  else if (scheme == 1) f(Int4());
  else f(Nf4());
}

template <class Scheme>
void round_group(Inputs<Scheme>& to, const float* x) {
  constexpr int GROUP = Scheme::GROUP;
  const float top = maximum(GROUP, [&](i64 i) { return magnitude(load(x + i)); });
  const float scale = std::max(top, 1e-30f) / Scheme::LARGEST, inverse = 1 / scale;
  i32 rounded[GROUP];
  const float total = sum(GROUP, [&](i64 i) {
    Vec shifted = load(x + i) * inverse + ROUNDER;
    write(rounded + i, shifted);
    return shifted - ROUNDER;
  });
  for (int i = 0; i < GROUP; i += 8) {
    UNROLL for (int j = 0; j < 8; j++) to.values[i + j] = rounded[i + Scheme::ORDER[j]];
  }
  to.scale = scale, to.total = total * scale;
}

}  // namespace

struct RoundInputs {
  void* staged;      // Inputs, by block of rows, then group, then row
  const float* x;    // [rows, inputs]
  const i32* order;  // null, or the input that each code multiplies
  i64 scheme, rows, inputs, groups;
};

OP(round_inputs, RoundInputs) {
  const Tiling blocks(a.rows, BLOCK_ROWS);
  with_scheme(a.scheme, [&](auto scheme) {
    using Scheme = decltype(scheme);
    worker.share_rows(a.rows, 2 * a.inputs, [&](i64 row) {
      const i64 block = blocks.tile_of(row), first = blocks.start(block);
      const i64 height = blocks.start(block + 1) - first;
      auto* to = (Inputs<Scheme>*)a.staged + first * a.groups + row - first;
      const float* x = a.x + row * a.inputs;
      for (i64 g = 0, k = 0; g < a.groups; g++, k += Scheme::GROUP) {
        float gathered[Scheme::GROUP];
        const bool plain = !a.order && k + Scheme::GROUP <= a.inputs;
        for (int i = 0; !plain && i < Scheme::GROUP; i++) {
          i64 input = a.order ? a.order[k + i] : k + i;
          gathered[i] = input >= 0 && input < a.inputs ? x[input] : 0;
        }
        round_group(to[g * height], plain ? x + k : gathered);
      }
    });
  });
}

struct QuantizedLinear {
  Product product;
  const void* staged;
  const u8* codes;
  const void* scales;
  const u8* zeros;
  i64 scheme, groups;
};

template <class Scheme>
static void run_task(const QuantizedLinear& a, i64 first, i64 rows, i64 panel, int panels) {
  const auto* x = (const Inputs<Scheme>*)a.staged + first * a.groups;
  const auto* scales = (const typename Scheme::Scale*)a.scales;
  const i64 groups = a.groups, lead = std::min(groups, AHEAD_BYTES / Scheme::BYTES);
  alignas(64) float sums[BLOCK_ROWS * COLUMNS];
  std::fill_n(sums, rows * COLUMNS, 0.f);
  for (i64 g = 0; g < groups; g++, x += rows) {
    const i64 skip = lead + (g + lead < groups ? 0 : (panels - 1) * groups);  // into the next task
    for (int p = 0; p < panels; p++) {
      const i64 at = (panel + p) * groups + g;
      UNROLL for (int line = 0; line < Scheme::BYTES; line += 64) {
        __builtin_prefetch(a.codes + (at + skip) * Scheme::BYTES + line, 0, 2);
      }
      __builtin_prefetch(scales + (at + skip) * LANES, 0, 2);
      const u8* zeros = a.zeros ? a.zeros + at * LANES : nullptr;
      if (zeros) __builtin_prefetch(zeros + skip * LANES, 0, 2);
      Scheme::add(sums + p * LANES, {a.codes + at * Scheme::BYTES, scales + at * LANES, zeros}, x,
                  rows);
    }
  }
  for (i64 m = 0; m < rows; m++) a.product.finish(sums + m * COLUMNS, first + m, panel, panels);
}

OP(quantized_linear, QuantizedLinear) {
  const Tiling blocks(a.product.rows, BLOCK_ROWS);
  with_scheme(a.scheme, [&](auto scheme) {
    a.product.share(worker, blocks.count, [&](i64 block, i64 panel, int panels) {
      const i64 first = blocks.start(block);
      run_task<decltype(scheme)>(a, first, blocks.start(block + 1) - first, panel, panels);
    });
  });
}
