"""Quantized weights: their one layout, and how dense weights are rounded into it."""
