"""Chooses what to run on a card: what was asked for, less whatever fails its self-check there."""

import logging
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fastgen._backends import selfcheck, xformers_attention
from fastgen._backends.cuda.card import Card
from fastgen._backends.cuda.ops import CudaBackend
from fastgen._backends.cuda.verdicts import Verdicts
from fastgen._backends.selfcheck import Product
from fastgen._base.options import Options
from fastgen._distributed.ranks import Ranks
from fastgen.errors import ConfigError

log = logging.getLogger("fastgen")
KERNELS = ("embed", "add_norm", "linear", "swiglu", "rope_cache", "copy_pages", "sample")
# By what was asked for, the attentions to try in turn.
ATTENTIONS = {
    "auto": ("hybrid", "triton", "xformers"),
    "triton": ("triton", "xformers"),
    "xformers": ("xformers", "triton"),
}
DOCTOR = "run `fastgen doctor` to have it checked again"


@dataclass
class Checker:
    """The back end keeps it, for the checks that wait until weights and steps are known."""

    verdicts: Verdicts
    step_graph: str = ""  # the label of a whole step's capture, with this run's settings

    def passes(
        self,
        name: str,
        product: Product | None = None,
        attention: str = "torch",
        failed: frozenset[str] = frozenset(),
        instead: str = "plain torch does it",
    ) -> bool:
        """Checks op `name` on a back end with this attention and these ops replaced."""
        verdicts, shape = self.verdicts, replace(self.verdicts.shape, product=product)
        label = {"attention": f"{attention} attention", "graph": f"graph with {attention}"}
        full = selfcheck.label_of(label.get(name, name), name, shape)
        if not verdicts.recall(full):
            settings = (Ranks(), attention, failed, shape.deterministic)
            verdicts.check(
                full, name, CudaBackend(verdicts.device, verdicts.dtype, *settings), shape
            )
        if not (failure := verdicts.found[full]):
            return True
        problem = f"{full} failed its self-check ({failure})"
        if verdicts.reporting:
            log.warning("%s, so %s", problem, instead)
        elif shape.deterministic and name != "graph":  # whatever replaced it would not repeat
            raise ConfigError(f"{problem}: drop --deterministic, or {DOCTOR}")
        else:
            log.warning("%s, so %s: %s", problem, instead, DOCTOR)
        return False

    def record_step_graph(self, failure: str) -> None:
        self.verdicts.record(self.step_graph, failure)

    def step_graph_passed(self) -> bool:
        if self.verdicts.recall(self.step_graph):
            failure = self.verdicts.found[self.step_graph]
            log.warning("a step failed as a graph (%s), so steps run eagerly: %s", failure, DOCTOR)
        return self.step_graph not in self.verdicts.found


def choose(verdicts: Verdicts, ranks: Ranks, options: Options) -> CudaBackend:
    """Every rank takes the same path, since graphs pad the batch that collectives carry."""
    device, dtype, checker = verdicts.device, verdicts.dtype, Checker(verdicts)
    say = log if ranks.rank == 0 else logging.Logger("silent", logging.CRITICAL)

    def everywhere(passes: Callable[[], bool]) -> bool:
        return all(ranks.gather_ints(ranks.together(passes)))

    # A deterministic run has neither cuBLAS nor its SwiGLU: its products are checked as they load.
    names = [n for n in KERNELS if not (options.deterministic and n in ("linear", "swiglu"))]
    names += ["soft_cap"] * verdicts.shape.caps_logits + ["experts"] * bool(verdicts.shape.mixture)
    failed = frozenset(name for name in names if not everywhere(partial(checker.passes, name)))
    attention = "torch"
    for kind in ["triton"] if options.deterministic else ATTENTIONS[options.attention]:
        problem = None if kind == "triton" else _xformers_problem(kind, verdicts, options)
        if any(ranks.gather_ints(problem is not None)):
            problem = problem or "xformers cannot run on another rank"
            if options.attention == "xformers":
                raise ConfigError(f"{problem}: pass --attention triton")
            say.info("passing over xformers attention: %s", problem)
        elif everywhere(
            partial(checker.passes, "attention", None, kind, failed, "another is next")
        ):
            attention = kind
            break

    setup = (attention, sorted(failed), ranks.size, options.quantize, options.offload)
    checker.step_graph = f"step graph {zlib.crc32(repr((setup, options.kv_dtype)).encode()):x}"
    graph_passes = partial(checker.passes, "graph", None, attention, failed, "steps run eagerly")
    if not everywhere(checker.step_graph_passed):
        failed |= {"graph"}
    elif CudaBackend(device, dtype, ranks, attention, failed).can_capture:
        wanted = verdicts.reporting or "NO_CUDA_GRAPHS" not in os.environ
        if all(ranks.gather_ints(wanted)) and not everywhere(graph_passes):
            failed |= {"graph"}
    elif device.type == "cuda":
        say.warning("a plain torch op that cannot be captured is in use, so steps run eagerly")
    ops = CudaBackend(device, dtype, ranks, attention, failed, options.deterministic)
    ops.verdicts, ops.checker = verdicts.found, checker
    for name in selfcheck.ON_DEMAND if verdicts.reporting else ():
        ops.require(name)
    return ops


def _xformers_problem(kind: str, verdicts: Verdicts, options: Options) -> str | None:
    shape, capability = verdicts.shape, Card.of(verdicts.device).capability
    if shape.int8_cache:
        return xformers_attention.NO_INT8
    if shape.needs_own_attention:
        return xformers_attention.NO_WINDOW
    if kind == "hybrid":
        return xformers_attention.flash_problem(shape.head_dim, verdicts.dtype, capability)
    # Split-K puts sequences and KV heads on one axis of its grid, which CUDA limits.
    if (options.max_batch or max(CudaBackend.max_batches)) > (most := 65535 // shape.kv_heads):
        return f"xformers decodes this model with a --max-batch of at most {most}"
    return xformers_attention.kernel_problem(shape.head_dim, verdicts.dtype, capability)
