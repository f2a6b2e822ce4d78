"""Saves a quantized copy of a model."""

import argparse

from fastgen._cli import flags
from fastgen.errors import ConfigError


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_flags(parser)


def run(given: argparse.Namespace) -> int:
    raise ConfigError("this command is not built yet: use `fastgen generate`")
