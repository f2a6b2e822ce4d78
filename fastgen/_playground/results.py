"""Runs side by side.

Streamlit reads labels, captions and alerts as Markdown. So whatever a user, a model or an error
has said goes through `st.text` or `st.code`, and nothing else.
"""

from collections.abc import Callable
from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from fastgen._playground import chart
from fastgen._playground.engines import Run

STYLE = """<style>
[data-testid=stMainBlockContainer] { padding: 1.5rem 2.5rem 2rem }
[data-testid=stHeader] { background: none; pointer-events: none }
[data-testid=stHeader] button { pointer-events: auto }
[data-testid=stMetricValue] { font-size: 1.25rem }
[data-testid=stCode] code { font-size: 0.8rem }
[class*=st-key-answer] pre { padding: 0; background: none }
.st-key-runs, .st-key-chart {
  --least: 17rem; display: grid; align-items: stretch;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, var(--least)), 1fr))
}
/* Four that do not fit in a row go two by two. */
.st-key-runs:has(> :nth-child(4)) { --least: clamp(17rem, (71rem - 100%) * 999, 40%) }
[data-test-connection-state]:not([data-test-connection-state=CONNECTED])::after {
  content: "The connection is lost. Check that fastgen playground is running.";
  position: fixed; inset: 0 0 auto; z-index: 2000000; padding: 0.5rem;
  text-align: center; color: white; background: #b91c1c
}
</style>"""
STATES = {
    "waiting": "Waiting for its turn",
    "loading": "Loading the engine",
    "running": "Running",
    "stop": "Finished",
    "length": "Reached the limit of new tokens",
    "stopped": "Stopped",
    "dropped": "Cut short by a lost connection",
    "failed": "Failed",
}
OFFLOADS = {"none": "no offload", "layers": "layer offload", "sparse": "sparse offload"}


def draw(runs: dict[int, Run], live: Run | None) -> Callable[[], None]:
    """Returns a way to draw the live run's progress again."""
    if not runs:
        st.caption("Submit a prompt, then change a switch and submit it again to compare the runs.")
    refreshes, grid = [], st.container(key="runs")
    runs = dict(reversed(runs.items()))  # where cards wrap, a new one must still be in sight
    for number, run in runs.items():
        with grid.container(border=True, height="stretch", gap="xsmall", key=f"run-{number}"):
            refresh = _card(number, run, run is live)
        if run is live:
            refreshes.append(refresh)
    chart.draw({n: run for n, run in runs.items() if run is not live and run.stats.phases})
    return refreshes[0] if refreshes else lambda: None


def _card(number: int, run: Run, live: bool) -> Callable[[], None]:
    job, args = run.job, run.job.args
    steps = "replay" if job.replay else "eager"
    badge = " :orange-badge[approximate]" * (job.mode == "sparse" and not job.exact)
    st.markdown(
        f":{chart.color(number)}[**Run {number}**] · **{steps}, {OFFLOADS[job.mode]}**{badge}"
    )
    # Above all else, where a short window shows it. Its slot is there in every card, as `rest` is.
    failure = st.empty()
    if run.error and not live:
        with failure.container(gap="xsmall"):
            st.badge("Error", color="red")
            st.text(run.error)
    st.caption(
        f"{'chat' if job.chat else 'raw'} · temp. {args.temperature:g} · top-k {args.top_k} · "
        f"top-p {args.top_p:g} · seed {args.seed}"
    )
    st.text(job.prompt[:500], wrap=False)
    answer = st.container(height=190, key=f"answer-{number}", autoscroll=live).empty()
    refresh = partial(_progress, run, answer, st.empty())
    refresh()
    # One slot, or what a shifted run left here would linger for as long as the live one lasts.
    rest = st.empty()
    if not live:
        with rest.container(gap="xsmall"):
            _outcome(run)
    return refresh


def _progress(run: Run, answer: DeltaGenerator, status: DeltaGenerator) -> None:
    # The state is read first, so that a run is never shown as ended over part of its text.
    state = _state(run)
    if (reading := run.reading) and not run.done.is_set():
        told = f"Reading the prompt · {reading.computed:,} of {reading.length:,} tokens"
        answer.progress(min(reading.computed / reading.length, 1.0), told)
    else:  # `text` would strip the indentation, and `code` only takes a newline from each end
        answer.code(f"\n{run.text}\n", language=None, wrap_lines=True)
    status.caption(state + f" · {run.tokens:,} token{'s' * (run.tokens > 1)}" * (run.tokens > 0))


def _state(run: Run) -> str:
    if run.stopping and not run.done.is_set():
        return "Stopping"
    if run.state == "length" and run.tokens < run.job.args.gen_length:
        return "Reached the end of the context"
    return STATES[run.state]


def _outcome(run: Run) -> None:
    if not (stats := run.stats).phases:
        return
    rates = chart.rates(stats)
    with st.container(horizontal=True, horizontal_alignment="distribute"):
        metric = partial(st.metric, width="content")
        metric("Decode", f"{chart.figure(rates['Decode'])} tok/s" if "Decode" in rates else None)
        metric("Memory", f"{stats.memory / 1e6:,.0f} MB")
        metric("Peak", f"{stats.peak_memory / 1e6:,.0f} MB")
    seconds = {phase.name: phase.time for phase in stats.phases}
    notes = []
    if "Decode" not in rates:  # the engine's figures for a token would then be the prompt's
        notes.append("It ended before any decode step.")
    elif stats.hit_rate is not None:
        moved = f"{stats.bytes_per_token / 1e6:,.1f} MB moved per token, {stats.hit_rate:.0%} hits"
        notes.append(f"Weight budget {run.budget}: {moved if stats.bytes_moved else 'all fit'}.")
    if "warmup" in seconds:
        notes.append(f"Capturing the graph took {seconds['warmup']:.3f} s.")
    if run.job.replay and "eager" in seconds and "graph" not in seconds:
        notes.append("This engine cannot replay, so it ran eagerly.")
    if notes:
        st.caption(" ".join(notes))
