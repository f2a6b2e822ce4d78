"""The engine's settings, checked before anything slow is done. It imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from fastgen._base import checks
from fastgen._base.settings import declared, setting
from fastgen.errors import ConfigError

SCHEMES = ("int8", "int4", "nf4")
MAX_DRAFT_TOKENS, DEFAULT_DRAFT_TOKENS = 64, 8
DEFAULT_DENSITY = 1.0
RANK_TIMEOUT = 120.0  # seconds
SPARSE_IS_DENSE = "--offload sparse moves single neurons, which quantized weights keep in groups: "
# A job may resume with another value. It compares the files by their content.
_harmless = partial(setting, changes_results=False)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `FastGen.build`. The types are those that the values have once checked."""

    device: Any = _harmless(None, str, "cpu, cuda or cuda:N (default: a GPU if there is one)")
    tokenizer_path: str | None = _harmless(
        None,
        str,
        "the file, folder or id of a tokenizer that is not beside the weights",
        metavar="PATH",
    )
    # This and lora_any_base only lift a refusal, so a job may add them as it goes on.
    meta_chat_format: bool = _harmless(
        False, bool, "chat in Llama 2's or Llama 3's format with a model that has no template"
    )
    revision: str | None = _harmless(
        None, str, "a branch, tag or commit of the model on Hugging Face", metavar="NAME"
    )
    dtype: str = setting(
        "auto",
        str,
        "of the weights; auto is as stored",
        choices=("auto", "float32", "float16", "bfloat16"),
    )
    backend: str = setting(
        "auto",
        str,
        "which kernels run; reference is plain torch",
        choices=("auto", "cpu", "cuda", "reference"),
    )
    attention: str = setting(
        "auto", str, "which attention kernel runs", choices=("auto", "triton", "xformers")
    )
    threads: int | None = _harmless(
        None, int, "for each rank (default: its share of the cores)", 1, 1024
    )
    max_batch: int | None = _harmless(None, int, "the most sequences that run at once", 1, 4096)
    max_seq_len: int | None = setting(None, int, "the context (default: the model's)", 1, 1 << 24)
    kv_cache_tokens: int | None = _harmless(
        None, int, "the tokens that the KV cache holds (default: by free memory)", 1, 1 << 34
    )
    prefix_cache: bool = _harmless(True, bool, "compute a shared prefix only once")
    speculate: int = _harmless(
        None,
        int,
        "speculative decoding: draft up to N tokens a step; try 15 (default: 0, or 8 with --draft)",
        0,
        MAX_DRAFT_TOKENS,
    )
    draft: str | None = _harmless(
        None, str, "a small model that drafts tokens for this one", metavar="MODEL"
    )
    draft_quantize: str | None = _harmless(None, str, "round the draft's weights", choices=SCHEMES)
    quantize: str | None = setting(None, str, "round the weights while loading", choices=SCHEMES)
    kv_dtype: str | None = setting(
        None, str, "of the KV cache; int8 nearly doubles what it holds", choices=("auto", "int8")
    )
    lora: dict[str, Any] = _harmless(None, dict, "a PEFT adapter; repeatable", metavar="NAME=PATH")
    lora_any_base: bool = _harmless(False, bool, "take adapters that name another base model")
    offload: str | None = setting(
        None,
        str,
        "stream layers, or move only the experts or neurons in use",
        choices=("layers", "sparse"),
    )
    weight_budget: int | None = _harmless(
        None,
        str,
        "a rank's memory for weights with --offload (default: half of what is free)",
        metavar="SIZE",
    )
    mlp_density: float | None = setting(
        None,
        float,
        "the share of neurons that --offload sparse keeps; below 1 it is approximate (default: 1)",
        0.01,
        1,
    )
    deterministic: bool = setting(
        False, bool, "the same bits in any batch, on a GPU too; the cpu back end always gives them"
    )
    rank_timeout: float = _harmless(
        RANK_TIMEOUT,
        float,
        "give up on a rank that is silent for so long",
        2,
        86400,
        metavar="SECONDS",
    )

    @staticmethod
    def of(settings: Mapping[str, Any], page: str) -> "Options":
        if unknown := sorted(settings.keys() - declared(Options).keys()):
            raise ConfigError(f"there is no setting {unknown[0]!r}: see {page}")
        return Options(**settings)

    def __post_init__(self) -> None:
        values = vars(self)  # the way to change a frozen object
        values["dtype"] = str(self.dtype).removeprefix("torch.")
        for name, each in declared(Options).items():
            values[name] = each.checked(name, values[name], ConfigError)
        if self.tokenizer_path is not None:
            wanted = "a tokenizer's file or folder"
            values["tokenizer_path"] = checks.path("tokenizer_path", self.tokenizer_path, wanted)
        if self.revision is not None:
            is_name = isinstance(self.revision, str) and re.fullmatch(
                r"\w[\w./+@-]*", self.revision
            )
            if not is_name or ".." in self.revision:
                raise ConfigError(
                    f"revision is {checks.brief(self.revision)}: give a branch, a tag or a commit"
                )
        if not isinstance(lora := {} if self.lora is None else self.lora, Mapping):
            raise ConfigError(f"lora is {checks.brief(lora)}: give a dict of names and folders")
        values["lora"] = {name: checks.adapter(name, path) for name, path in lora.items()}
        self._check_drafts(values)
        self._check_offload(values)

    def _check_drafts(self, values: dict[str, Any]) -> None:
        if self.draft is not None:
            values["draft"] = checks.model("draft", self.draft)
        elif self.draft_quantize:
            raise ConfigError("--draft-quantize needs a draft model: add --draft MODEL, or drop it")
        if self.speculate is None:
            values["speculate"] = DEFAULT_DRAFT_TOKENS * bool(self.draft)
        if self.draft and not self.speculate:
            raise ConfigError("--speculate 0 leaves the draft model nothing to do: drop one")

    def _check_offload(self, values: dict[str, Any]) -> None:
        if self.weight_budget is not None:
            values["weight_budget"] = byte_count(self.weight_budget)
            if self.offload is None:
                raise ConfigError("--weight-budget needs a way to keep to it: add --offload layers")
        if self.offload != "sparse" and self.mlp_density is not None:
            raise ConfigError("--mlp-density belongs to --offload sparse: add that, or drop it")
        if self.quantize and self.mlp_density is not None:
            raise ConfigError(SPARSE_IS_DENSE + "drop --quantize, or use --offload layers")


CHOICES = {name: each.choices for name, each in declared(Options).items()}
HIGHEST = {name: each.high for name, each in declared(Options).items()}


def byte_count(value: Any) -> int:
    """Bytes, from a number or from a text such as 250MB or 1.5GiB."""
    text = value if isinstance(value, str) else checks.brief(value)
    if not isinstance(value, str | bool | float) and hasattr(value, "__index__"):
        return checks.integer("weight_budget", value, 1, 1 << 60, ConfigError)
    number = r"\d{1,19}\.?\d{0,19}(?:e\+?\d{1,2})?|\.\d{1,19}"
    if found := re.fullmatch(rf"({number}) *(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII):
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if 1 <= (size := int(Decimal(found[1]) * unit)) <= 1 << 60:
            return size
    raise ConfigError(
        f"weight_budget is {checks.brief(value)}: give a size such as 250MB, 1.5GB or 8GiB"
    )
