// Adds a block's output to the residual stream, and takes the RMSNorm of the sum.
#include "team.h"

struct AddNorm {
  float *out, *residual;  // [tokens, dim]
  const float *delta, *weight;
  i64 tokens, dim, accumulate;
  double eps;
};

OP(add_norm, AddNorm) {
  const i64 dim = a.dim;
  worker.share_rows(a.tokens, dim, [&](i64 token) {
    float *out = a.out + token * dim, *residual = a.residual + token * dim;
    const float* delta = a.delta + token * dim;
    float squares = sum(round_up(dim, LANES), [&](i64 i) {
      Vec x = load(delta + i, dim - i);
      if (a.accumulate) x += load(residual + i, dim - i);
      store(residual + i, x, dim - i);
      return x * x;
    });
    float scale = 1 / std::sqrt(squares / dim + (float)a.eps);
    for (i64 i = 0; i < dim; i += WIDTH) {
      store(out + i, load(residual + i, dim - i) * scale * load(a.weight + i, dim - i), dim - i);
    }
    worker.wrote({token, token + 1, 0, dim});
  });
}
