"""Answer a file of prompts, and resume where a killed job stopped."""

import argparse
import logging
import signal
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from fastgen._cli import flags
from fastgen._cluster import connection
from fastgen._jobs.job import RowSettings
from fastgen.errors import ConfigError

if TYPE_CHECKING:
    from fastgen.batch import Summary

log = logging.getLogger("fastgen")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_flags(parser)
    add = parser.add_argument
    add("input", metavar="INPUT", help="a file of prompts, or - for standard input")
    add("-o", "--output", metavar="OUT.jsonl", help="where the answers go")
    add("--overwrite", action="store_true", help="drop this job's earlier work, and start again")
    add("--dry-run", action="store_true", help="report rows, tokens and memory; load no weights")
    flags.add_settings(parser, "rows", RowSettings)
    flags.add_sampling_flags(parser)
    parser._option_string_actions["--seed"].help = "of the whole job (default: 0)"
    add = flags.add_cluster_flags(parser).add_argument
    add("--replicas", type=int, metavar="N", help="with --ray, copies of the model (default: 1)")


def run(given: argparse.Namespace) -> int:
    if given.output is None and not given.dry_run:
        raise ConfigError("the answers need a file: add -o OUT.jsonl")
    connection.check(given.ray, given.ranks, given.replicas)
    from fastgen import batch
    from fastgen._jobs import launch, plan

    args, engine, reading = flags.gen_args(given), flags.settings(given), _reading(given)
    args = replace(args, adapter=getattr(given, "adapter", args.adapter))  # "" is a choice too
    if given.dry_run:
        if given.ray is not None:
            log.warning("a dry run does not join the cluster: the cache is this machine's")
        if found := plan.make(launch.make_job(given.model, given.input, args, engine, **reading)):
            print(found.show())
        return int(bool(found and found.errors))
    previous = signal.signal(signal.SIGTERM, _terminated)
    try:
        how = {name: getattr(given, name) for name in ("overwrite", "ray", "replicas", "ranks")}
        settings = reading | engine | how
        summary = batch.run(given.model, given.input, given.output, args, **settings)
    except (KeyboardInterrupt, SystemExit):
        log.info("stopped: run it again%s to resume", " without --overwrite" * given.overwrite)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    for phase in summary.stats.phases:
        log.info("%s", phase.show())
    for line in summary.stats._footprint():
        log.info("%s", line)
    _report(summary, given.output)
    return int(summary.errors > 0)


def _report(summary: "Summary", output: str) -> None:
    if summary.row_settings:
        log.info("fields that were read as settings: %s", ", ".join(summary.row_settings))
    if summary.choice_mass is not None:
        log.info(
            f"the model gave the labels {summary.choice_mass:.1%} of its probability, on average"
        )
    if summary.cut:
        count = "1 answer was" if summary.cut == 1 else f"{summary.cut:,} answers were"
        log.warning("%s cut off by --max-tokens or the context (finish_reason: length)", count)
    log.info(
        f"{summary.rows:,} rows, {summary.errors:,} of them bad; {summary.computed:,} new answers "
        f"and {summary.reused:,} earlier ones are in {output}"
    )


def _reading(given: argparse.Namespace) -> dict[str, Any]:
    reading = flags.settings(given, RowSettings)
    if "template" in reading:
        reading["template"] = flags.unescaped(given.template)
    return reading


def _terminated(number: int, frame: object) -> NoReturn:
    """Unwinds, so that the last results and the manifest are saved."""
    raise SystemExit(128 + number)
