"""Lets `deterministic` hold in Triton's interpreter, which stands in for a card on a CPU."""

import functools

import numpy as np


@functools.cache
def order_dots() -> None:
    """Has `tl.dot` sum every output of a tile in the same order, as a card does.

    The interpreter calls NumPy's BLAS. On some CPUs, that rounds a row by its place in the tile.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(
        _: InterpreterBuilder, a: TensorHandle, b: TensorHandle, sums: TensorHandle, *__: object
    ) -> TensorHandle:
        left, right = (np.ascontiguousarray(x.data, sums.data.dtype) for x in (a, b))
        product = np.einsum("...ik,...kj->...ij", left, right)
        return TensorHandle(product + sums.data, sums.dtype.scalar)

    InterpreterBuilder.create_dot = dot
