// Copies rows of a plain matrix into panels.
#include "panels.h"
#include "team.h"

struct Pack {
  void* panels;
  const void* block;  // [rows, inputs], `stride` elements from row to row
  i64 dtype, first_row, rows, inputs, stride;
  i64 panel_stride;  // two panels in a gated matrix, else one
};

template <class T>
static void pack_panel(const Pack& a, i64 panel) {
  constexpr int UNIT = std::is_same_v<T, BFloat> ? 2 : 1;
  T* to = (T*)a.panels + panel * a.panel_stride;
  i64 begin = std::max(panel * LANES, a.first_row);
  i64 end = std::min(panel * LANES + LANES, a.first_row + a.rows);
  for (i64 start = 0; start < a.inputs; start += 256) {  // a piece that stays in the L1 cache
    i64 stop = std::min(start + 256, a.inputs);
    for (i64 row = begin; row < end; row++) {
      const T* from = (const T*)a.block + (row - a.first_row) * a.stride;
      T* lane = to + index_in_panel<T>(0, row % LANES);
      i64 k = start;
      for (; k + UNIT <= stop; k += UNIT) std::memcpy(lane + k * LANES, from + k, UNIT * sizeof(T));
      if (k < stop) lane[k * LANES] = from[k];
    }
  }
}

OP(pack, Pack) {
  i64 first = a.first_row / LANES, count = ceil_div(a.first_row + a.rows, LANES) - first;
  with_any_dtype(a.dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    worker.share_rows(count, LANES * a.inputs, [&](i64 i) { pack_panel<T>(a, first + i); });
  });
}
