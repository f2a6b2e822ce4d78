"""Quantizes a dense checkpoint as it is read, so that it is never whole in memory."""

from torch import Tensor

from fastgen._model_args import tensor_shapes
from fastgen._quantized.packed import Packed, whole_groups
from fastgen._quantized.rounding import quantize
from fastgen._source import Source
from fastgen.errors import ConfigError


def quantized(source: Source, scheme: str | None) -> Source:
    """`source`, with its layers in `scheme`."""
    stored = {kind for name, kind in source.schemes.items() if name.startswith("layers.")}
    if scheme is None or stored == {scheme}:
        return source
    if source.schemes:
        raise ConfigError(
            f"the checkpoint is already {' and '.join(sorted(stored))}: "
            f"drop --quantize {scheme}, or give the unquantized model"
        )
    return _Quantizing(source, scheme)


class _Quantizing:
    """The embedding and the head lose most at 4 bits: int4 gives them 8, and nf4 leaves them."""

    def __init__(self, source: Source, scheme: str) -> None:
        self.args, self.dtype, self._source = source.args, source.dtype, source
        self._shapes = tensor_shapes(source.args)
        self.schemes = {
            name: scheme if name.startswith("layers.") else "int8"
            for name, shape in self._shapes.items()
            if len(shape) == 2 and (name.startswith("layers.") or scheme != "nf4")
        }

    def read(
        self, name: str, rows: range | None = None, cols: range | None = None
    ) -> Tensor | Packed:
        if (scheme := self.schemes.get(name)) is None:
            return self._source.read(name, rows, cols)
        inputs = range(self._shapes[name][1])
        cols = inputs if cols is None else cols
        whole = whole_groups(cols, scheme)  # so that the rank count cannot change a code
        dense = self._source.read(name, rows, inputs[whole.start : whole.stop])
        assert isinstance(dense, Tensor)
        skipped = cols.start - whole.start
        return quantize(dense, scheme).narrow(range(skipped, skipped + len(cols)))
