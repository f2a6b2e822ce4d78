// What dense and quantized products share: how they are cut into tasks, and how a task ends.
#pragma once

#include "team.h"

constexpr int COLUMNS = 4 * LANES;  // of one task

// Rows are dealt into pieces of nearly equal height: a short one wastes the weights that it loads.
struct Tiling {
  i64 rows, count;
  Tiling(i64 rows, i64 most) : rows(rows), count(ceil_div(rows, most)) {}
  i64 start(i64 tile) const { return rows * tile / count; }
  i64 tile_of(i64 row) const { return (row * count + count - 1) / rows; }
};

struct Product {
  float* out;           // [rows, outputs], `out_stride` from row to row
  const float* addend;  // null, or [rows, outputs], twice as wide if gated
  i64 rows, outputs, out_stride, gated;

  // Calls f(block, first panel, 2 or 4 panels) for each of `blocks` blocks of rows.
  template <class F>
  void share(const Worker& worker, i64 blocks, F f) const {
    const i64 pairs = ceil_div(outputs, gated ? LANES : 2 * LANES);
    worker.share(blocks * pairs, 2, [&](i64 task, i64 end) {
      while (task < end) {
        i64 pair = task % pairs, count = std::min(end - task, pairs - pair);
        f(task / pairs, 2 * pair, 2 * count);
        task += count;
      }
    });
  }

  // Stores a row of a task's sums, through SwiGLU if gated.
  void finish(const float* sums, i64 row, i64 panel, int panels) const {
    const i64 first = (panel >> gated) * LANES;
    for (int i = 0; i < (panels >> gated) * LANES; i += WIDTH) {
      const i64 left = outputs - first - i;
      auto total = [&](int half) {
        Vec value = load(sums + i + (i / LANES * gated + half) * LANES);
        if (!addend) return value;
        return value + load(addend + ((row << gated) + half) * outputs + first + i, left);
      };
      Vec value = total(0);
      if (gated) value = value / (1 + exp(-value)) * total(1);
      store(out + row * out_stride + first + i, value, left);
    }
  }
};
