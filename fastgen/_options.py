"""The engine's settings, checked before anything slow is done. It imports no torch."""

from dataclasses import dataclass

from fastgen import _checks
from fastgen.errors import ConfigError

CHOICES = {
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "backend": ("auto", "cpu", "cuda", "reference"),
    "attention": ("auto", "triton", "xformers"),
    "quantize": ("int8", "int4", "nf4"),
    "kv_dtype": ("auto", "int8"),
}
HIGHEST = {"threads": 1024, "max_batch": 4096, "max_seq_len": 1 << 24, "kv_cache_tokens": 1 << 34}
MOST_GUESSES = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: str = "auto"
    backend: str = "auto"
    attention: str = "auto"
    threads: int | None = None
    max_batch: int | None = None
    max_seq_len: int | None = None
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    speculate: int = 0
    quantize: str | None = None
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, getattr(Options, name)):
                raise ConfigError(f"{name} is {_checks.brief(value)}: choose {', '.join(choices)}")
        for name, highest in HIGHEST.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(
                    self, name, _checks.integer(name, value, 1, highest, ConfigError)
                )
        _checks.flag("prefix_cache", self.prefix_cache, ConfigError)
        guesses = _checks.integer("speculate", self.speculate, 0, MOST_GUESSES, ConfigError)
        object.__setattr__(self, "speculate", guesses)
