"""Chooses what to run on a card: what was asked for, less whatever fails its self-check there."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fastgen import _host
from fastgen._backends import selfcheck, xformers_attention
from fastgen._backends.cuda.card import Card
from fastgen._backends.cuda.ops import CudaBackend
from fastgen._backends.selfcheck import Shape
from fastgen._ranks import Ranks
from fastgen.errors import ConfigError

log = logging.getLogger("fastgen")
KERNELS = ("embed", "add_norm", "linear", "swiglu", "rope_cache", "sample")


def folder() -> Path:
    return _host.cache_folder() / "self-check"


@dataclass
class Verdicts:
    """Each check's failure, or None. They are kept on disk, by card, versions, dtype and shape."""

    device: torch.device
    dtype: torch.dtype
    shape: Shape
    fresh: bool = False  # forget all verdicts, other models' too: a failure may have been cured
    found: dict[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shape = replace(self.shape, int8_cache=False)  # labels tell the caches apart
        facts = (Card.of(self.device), selfcheck.versions(), self.dtype, shape)
        digest = hashlib.sha256(repr(facts).encode())
        for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
            digest.update(source.read_bytes())
        self._folder = folder() / digest.hexdigest()[:16]
        if self.fresh:
            shutil.rmtree(folder(), ignore_errors=True)

    def failure(self, label: str, name: str, attention: str, failed: frozenset[str]) -> str | None:
        """Checks op `name` on a back end with this attention and these ops replaced."""
        path = self._folder / f"{label}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if not self.fresh:
                self.found[label] = json.loads(path.read_text())["failure"]
                return self.found[label]
        ops = CudaBackend(self.device, self.dtype, Ranks(), attention, failed)
        self.found[label] = failure = selfcheck.check(ops, name, self.shape)
        with contextlib.suppress(OSError):  # without a cache, the checks merely run every time
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps({"failure": failure}))
            draft.replace(path)
        try:
            ops.mark().synchronize()
            ops.close()
        except RuntimeError as error:  # a bad access ends all work on the card for this process
            remedy = "run a model twice" if self.fresh else "run again"
            raise ConfigError(
                f"checking {label} crashed the GPU ({failure}): {remedy}, and it is left out"
            ) from error
        return failure


def choose(verdicts: Verdicts, ranks: Ranks, asked: str) -> CudaBackend:
    """Every rank takes the same path, since graphs pad the batch that collectives carry."""
    device, dtype, shape = verdicts.device, verdicts.dtype, verdicts.shape
    say = log if ranks.rank == 0 else logging.Logger("silent", logging.CRITICAL)

    def passes_here(
        label: str, name: str, attention: str, failed: frozenset[str], instead: str
    ) -> bool:
        label = selfcheck.label_of(label, name, shape)
        if failure := verdicts.failure(label, name, attention, failed):
            remedy = "" if verdicts.fresh else ": run `fastgen doctor` to have it checked again"
            log.warning("%s failed its self-check (%s), so %s%s", label, failure, instead, remedy)
        return failure is None

    def passes(label: str, name: str, attention: str, failed: frozenset[str], instead: str) -> bool:
        passed = ranks.together(lambda: passes_here(label, name, attention, failed, instead))
        return all(ranks.gather_ints(passed))

    failed = frozenset(
        name
        for name in KERNELS
        if not passes(name, name, "torch", frozenset(), "plain torch does it")
    )
    order = ["triton", "xformers"] if asked == "triton" else ["xformers", "triton"]
    order, attention = ["triton"] if shape.int8_cache else order, "torch"
    for kind, other in zip(order, [*order[1:], "plain torch"], strict=True):
        if kind == "xformers":
            problem = xformers_attention.kernel_problem(
                shape.head_dim, dtype, Card.of(device).capability
            )
            if any(ranks.gather_ints(problem is not None)):
                problem = problem or "xformers cannot run on another rank"
                if asked == "xformers":
                    raise ConfigError(f"{problem}: pass --attention triton")
                say.info("passing over xformers attention: %s", problem)
                continue
        if passes(f"{kind} attention", "attention", kind, failed, f"{other} attention is next"):
            if (asked, kind) == ("auto", "xformers"):
                say.info("choosing xformers attention: it imports, and supports this model")
            attention = kind
            break

    if device.type == "cuda":
        if not CudaBackend(device, dtype, ranks, attention, failed).can_capture:
            say.warning("a plain torch op that cannot be captured is in use, so steps run eagerly")
        elif not passes(f"graph with {attention}", "graph", attention, failed, "steps run eagerly"):
            failed |= {"graph"}
    ops = CudaBackend(device, dtype, ranks, attention, failed)
    ops.verdicts = verdicts.found
    ops.passes = lambda name: passes_here(name, name, "torch", frozenset(), "plain torch does it")
    if verdicts.fresh:
        ops.require(*selfcheck.OPTIONAL)
    return ops
