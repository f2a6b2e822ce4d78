"""The results so far, for people. A part's latest run stands for it."""

from typing import Any

from fastgen._bench.table import columns

Entry = dict[str, Any]
BATCH_1, JOB, SAMPLES_JOB = "batch 1", "job", "job, n=16"


def summarize(entries: list[Entry]) -> str:
    points: dict[tuple[str, str], Entry] = {}
    outcomes: dict[str, Entry] = {}
    for entry in entries:
        if entry.get("started"):
            points = {key: found for key, found in points.items() if key[0] != entry["part"]}
        if "point" in entry:
            points[entry["part"], entry["point"]] = entry
        else:
            outcomes[entry["part"]] = entry
    hardware = outcomes.pop("machine")["hardware"]
    heading = hardware["gpu"] or "A rehearsal on a CPU, which says nothing about a GPU"
    troubles = [f"{part}: {trouble}" for part, e in outcomes.items() if (trouble := _trouble(e))]
    passed = f"{len(outcomes) - len(troubles)} of {len(outcomes)} parts passed."
    return "\n\n".join([heading, "\n".join([passed, *troubles]), _targets(points), _table(points)])


def _trouble(entry: Entry) -> str | None:
    if "gap" in entry:
        return f"GAP: {entry['gap']}"
    if entry.get("started"):
        return "UNFINISHED: see log.txt"
    return entry["failure"] and f"FAILED: {entry['failure']}"


def _targets(points: dict[tuple[str, str], Entry]) -> str:
    def figure(part: str, point: str, key: str = "tokens_per_s") -> float:
        return float(points.get((part, point), {}).get(key, "nan"))

    def cost(point: str) -> float:
        return figure("default", point) / figure("deterministic", point) - 1

    int4 = figure("int4", BATCH_1) / figure("default", BATCH_1)
    lines = [["", "measured", "target on an H100"]]
    for name, value, form, target in (
        ("batch 1, of copy bandwidth", figure("default", BATCH_1, "bandwidth"), "{:.0%}", "85%"),
        ("the job", figure("default", JOB, "seconds"), "{:.1f} s", "under 28 s"),
        ("deterministic's cost, batch 1", cost(BATCH_1), "{:+.0%}", "under 25%"),
        ("deterministic's cost, the job", cost(JOB), "{:+.0%}", "under 10%"),
        ("int4 over 16 bits, batch 1", int4, "{:.2f}x", "2x"),
    ):
        lines.append([name, form.format(value) if value == value else "-", target])
    return columns(lines, left=1)


def _table(points: dict[tuple[str, str], Entry]) -> str:
    def cell(entry: Entry, key: str) -> str:
        usual = points.get(("default", entry["point"]), entry)
        if key not in entry:
            return "-"
        return f"{entry[key]:,.1f}" + f" ({entry[key] / usual[key]:.2f}x)" * (usual is not entry)

    lines = [["part", "point", "tokens/s (over default)", "prefill, tokens/s"]]
    for key, entry in points.items():
        lines.append([*key, cell(entry, "tokens_per_s"), cell(entry, "prefill_tokens_per_s")])
    return columns(lines, left=2)
