// Picks rows out of a matrix, and clears memory.
#include "team.h"

struct TakeRows {
  float* out;  // [rows, dim]
  const float* x;
  const i32* index;
  i64 rows, dim;
};

OP(take_rows, TakeRows) {
  worker.share_rows(a.rows, a.dim, [&](i64 row) {
    std::copy_n(a.x + a.index[row] * a.dim, a.dim, a.out + row * a.dim);
  });
}

struct Clear {
  i32* words;
  i64 count;
};

OP(clear, Clear) {
  worker.share(a.count, 4096,
               [&](i64 begin, i64 end) { std::fill(a.words + begin, a.words + end, 0); });
}
