"""Try prompts in a browser, and compare replay and offloading side by side."""

import argparse
import os
import socket
from contextlib import closing
from importlib.util import find_spec

from fastgen._base import checks
from fastgen._base.host import listen
from fastgen._cli import flags
from fastgen._playground.engines import Engines
from fastgen._playground.messages import MODES, Job, Loaded, Recipe
from fastgen.config import checked_args
from fastgen.errors import ConfigError

LOOPBACK, PORT = "127.0.0.1", 8501
# One sequence keeps each cache small. A prefix hit would flatter the prefill of a repeated prompt.
DEFAULTS = {"max_batch": 1, "prefix_cache": False, "gen_length": 256, "seed": 0}
HELP = {
    "gen_length": f"the most new tokens (default: {DEFAULTS['gen_length']})",
    "seed": f"makes the answers repeat (default: {DEFAULTS['seed']})",
    "n": argparse.SUPPRESS,
    "logprobs": argparse.SUPPRESS,
    "max_batch": "the sequences that each cache has room for (default: 1)",
    "prefix_cache": "reuse prefixes (default: off, so that prefill rates compare)",
    "offload": "the mode that the page starts on (default: none)",
    "weight_budget": "room for weights when offloading, as in 4GB (default: about 3/4 of them)",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=int, default=PORT, metavar="N", help=f"0 takes a free one (default: {PORT})")
    add("--no-instruction-tags", action="store_true", help="start with the chat format off")
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)
    parser.set_defaults(**DEFAULTS)
    for action in parser._actions:
        action.help = HELP.get(action.dest, action.help)
        if action.dest == "offload":
            action.choices = MODES


def run(given: argparse.Namespace) -> int:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError("the playground runs on one rank: start it without torchrun")
    if not find_spec("streamlit"):
        raise ConfigError("the playground needs Streamlit: pip install 'fastgen-llm[playground]'")
    start, recipe = _first_job(given), Recipe(given.model, flags.settings(given))
    recipe.for_mode(start.mode).options()
    recipe.for_mode("sparse" if "mlp_density" in given else "layers").options()
    port = checks.integer("--port", given.port, 0, 65535, ConfigError)
    with (
        listen(socket.AF_INET, LOOPBACK, port, "--port") as listener,
        closing(Engines(recipe)) as engines,
    ):
        model = engines.load(start.mode)
        assert model is not None
        _check_density(given, model)
        from fastgen._playground import page, server

        server.serve(listener, page.Page(engines, model, start).draw)
    return 0


def _check_density(given: argparse.Namespace, model: Loaded) -> None:
    """Or it would be the first sparse run that told."""
    if "mlp_density" not in given:
        return
    if model.no_sparse:
        raise ConfigError(f"{model.no_sparse}: drop --mlp-density")
    if model.exact and given.mlp_density != 1:
        raise ConfigError("--offload sparse is exact for this model: drop --mlp-density")


def _first_job(given: argparse.Namespace) -> Job:
    flags.require_adapter_choice(given)
    checked_args(args := flags.gen_args(given))
    checks.integer("--max-tokens", args.gen_length, 1, 1 << 24, ConfigError)
    checks.integer("--top-k", args.top_k, 0, 1 << 24, ConfigError)
    if args.n > 1:
        raise ConfigError("the playground shows one answer for each run: drop --samples")
    if args.logprobs is not None:
        raise ConfigError("the playground shows no log-probabilities: drop --logprobs")
    mode, replay = getattr(given, "offload", "none"), "NO_CUDA_GRAPHS" not in os.environ
    return Job("", args, not given.no_instruction_tags, mode, replay)
