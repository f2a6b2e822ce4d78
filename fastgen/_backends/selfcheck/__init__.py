"""Runs an op of a back end at a model's sizes, and compares it with the reference op on the CPU."""

import importlib.metadata

import torch

from fastgen._backends.base import is_out_of_memory
from fastgen._backends.reference import Backend
from fastgen._backends.selfcheck import invariance
from fastgen._backends.selfcheck.accuracy import CHECKS, ON_DEMAND, OPTIONAL
from fastgen._backends.selfcheck.inputs import SCHEMES, Inputs, Product, Shape
from fastgen._distributed.ranks import Ranks
from fastgen._quantized.packed import GROUP

__all__ = ["CHECKS", "ON_DEMAND", "OPTIONAL", "Product", "Shape"]

READ_THE_CACHE = ("rope_cache", "copy_pages", "attention", "graph")


class Raised(str):
    """The failure of a check that raised. A missing compiler, say, may be there the next time."""


def label_of(label: str, name: str, shape: Shape) -> str:
    """What to call the check of op `name`, which is another check with another cache or matrix."""
    if product := shape.product:
        kind = "gated " * product.gated + "adapted " * product.addend
        return f"{label} {kind}product of {product.outputs} x {product.inputs}"
    return f"int8 {label}" if shape.int8_cache and name in READ_THE_CACHE else label


def versions() -> dict[str, str | None]:
    """Of the packages that a verdict depends on. None where one is not installed."""
    found: dict[str, str | None] = {"torch": str(torch.__version__), "CUDA": torch.version.cuda}
    for name in ("triton", "xformers"):
        found[name] = next((d.version for d in importlib.metadata.distributions(name=name)), None)
    return found


def cause_of(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    kind = type(error).__name__  # Triton quotes the source first, and gives the cause last
    return f"{kind}: {lines[-1] if 'Compil' in kind else lines[0]}"[:200]


def check(ops: Backend, name: str, shape: Shape) -> str | None:
    """What went wrong, or None. Running out of memory is no fault of an op, and is raised.

    It changes the settings of `ops`, which must not serve a model afterwards.
    """
    reference = Backend(torch.device("cpu"), torch.float32, Ranks())
    if shape.int8_cache:
        reference.cache_dtype = ops.cache_dtype = torch.int8
    counts = shape.expert_token_counts(ops) if name.endswith("experts") else ops.token_counts()
    wanted = CHECKS[name](Inputs(reference, shape, brief=True), counts)
    proof = invariance.CHECKS.get(name) if shape.deterministic else None
    try:
        found = [tensor.cpu() for tensor in CHECKS[name](Inputs(ops, shape), counts)]
        repeats = not proof or all(torch.equal(*pair) for pair in proof(Inputs(ops, shape)))
    except Exception as error:  # compilers and drivers raise anything
        if is_out_of_memory(error):
            raise
        return Raised(cause_of(error))
    if ops.capture_failure:
        return Raised(ops.capture_failure)
    tolerance = _tolerance(ops, name, shape)
    for ours, theirs in zip(found, wanted, strict=True):
        error_size = float((ours.double() - theirs).abs().max())
        allowed = tolerance * float(theirs.abs().max()) if theirs.is_floating_point() else 0
        if not error_size <= allowed:
            return f"its result is off by {error_size:.3g}"
    return None if repeats else "a row's bits depend on its batch"


def _tolerance(ops: Backend, name: str, shape: Shape) -> float:
    dtype = ops.activation_dtype if name in SCHEMES else ops.dtype  # the inputs are exact in any
    tolerance = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}[dtype]
    if ops.device.type == "cuda":  # the program may allow TF32, which is as coarse as float16
        tolerance = max(tolerance, 8e-3)
    # A code at a tie may round the other way, and the native kernels round these products' inputs.
    packed = name.removesuffix("_experts") in (*GROUP, "rotated", "order")
    if packed or (shape.int8_cache and name in READ_THE_CACHE):
        tolerance = max(tolerance, 2e-2)
    return tolerance
