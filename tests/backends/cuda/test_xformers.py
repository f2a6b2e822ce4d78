"""What reaches xformers' kernels, where there is no GPU to run them."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fastgen._backends import selfcheck, xformers_attention
from fastgen._backends.cuda.ops import CudaBackend
from fastgen._backends.xformers_attention import XformersAttention
from fastgen._distributed.ranks import Ranks
from tests.conftest import ROOT
from tests.interpreter import needs_interpreter

pytestmark = pytest.mark.skipif(bool(xformers_attention.import_problem()), reason="needs xformers")


def flash(q, k, v, q_starts, k_starts, used, max_q, max_k, dropout, scale, causal, **rest):
    """FlashAttention 2 for sequences of several lengths: what it demands, and what it computes."""
    for x in (q, k, v):
        assert x.ndim == 3 and x.dtype == torch.float16 and x.stride(-1) == 1
        assert x.stride(0) % 8 == x.stride(1) % 8 == x.data_ptr() % 16 == 0
    for x in (q_starts, k_starts, used):
        assert x.dtype == torch.int32 and x.is_contiguous()
    assert len(q_starts) == len(k_starts) == len(used) + 1 and k.shape == v.shape
    assert (q_starts[0], q_starts[-1], k_starts[-1]) == (0, len(q), len(k))
    assert q_starts.diff().max() <= max_q and used.max() <= max_k
    assert causal and not dropout and rest["block_tables"] is None
    if max_q == 1:  # it makes a group's heads into queries, and never reads `q_starts`
        assert len(q) == len(used)
        q_starts = torch.arange(len(q) + 1)
    outputs = []
    for queries, first, count in zip(
        q.split(q_starts.diff().tolist()), k_starts[:-1], used, strict=True
    ):
        visible = torch.ones(len(queries), count, dtype=torch.bool).tril(count - len(queries))
        own = (queries, k[first : first + count], v[first : first + count])
        mixed = F.scaled_dot_product_attention(
            *(x.transpose(0, 1).float() for x in own), visible, scale=scale, enable_gqa=True
        )
        outputs.append(mixed.transpose(0, 1))
    return torch.cat(outputs).half(), None, None


@needs_interpreter
@pytest.mark.parametrize("kind", ["hybrid", "xformers"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (2, 2), (3, 1)])
def test_prompts_reach_flash_attention_as_it_demands(monkeypatch, kind, heads, kv_heads):
    groups = []

    def noted(*args, **kwargs):
        groups.append(args[3].diff().tolist())
        return flash(*args, **kwargs)

    monkeypatch.setattr(xformers_attention.fmha().flash.FwOp, "OPERATOR", noted)
    monkeypatch.setattr(XformersAttention, "_through_mask", XformersAttention._through_kernel)
    ops = CudaBackend(torch.device("cpu"), torch.float16, Ranks(), kind, frozenset({"rope_cache"}))
    ops.card = replace(ops.card, processors=0)
    assert selfcheck.check(ops, "attention", selfcheck.Shape(32, heads, kv_heads, 16)) is None
    if kind == "hybrid":  # short prompts are Triton's
        assert groups == [[67, 1]]
    else:  # the last has only feeds of one token
        assert groups == [[3, 5], [67, 1], [7, 3], [3], [1, 1]]


@pytest.mark.slow
def test_it_imports_quietly_and_accepts_the_flash_attention_of_this_torch():
    script = """
import torch
torch.backends.cuda.is_flash_attention_available = lambda: True
from fastgen._backends.xformers_attention import fmha
assert fmha().flash.FwOp.is_available()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
