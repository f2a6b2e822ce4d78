"""The controls, and one tab's runs. Streamlit draws all of it again after every click."""

import re
import secrets
import unicodedata
from dataclasses import dataclass, fields, replace
from functools import partial

import streamlit as st
from streamlit import runtime
from streamlit.runtime.scriptrunner import get_script_run_ctx

from fastgen._base.options import DEFAULT_DENSITY
from fastgen._playground import results
from fastgen._playground.engines import Engines, Run
from fastgen._playground.messages import MODES, Job, Loaded
from fastgen.config import GenArgs

KEPT_RUNS = 4
REDRAW_SECONDS = 0.2
SLIDERS = ("gen_length", "temperature", "top_k", "top_p")
BAD_SEED = "The seed must be a whole number from 0 to 2^64 - 1, or empty."
BLANK = "The prompt is blank. Type one first."


def _seed(text: str) -> int | None:
    """None if it is bad. An empty one is drawn here, so that the run can show it."""
    text = text.strip() or str(secrets.randbelow(10**6))
    return int(text) if re.fullmatch("[0-9]{1,20}", text) and int(text) < 2**64 else None


def _blank(text: str) -> bool:
    """Whether it has only spaces, controls and characters of no width."""
    return all(unicodedata.category(c) in ("Zs", "Zl", "Zp", "Cc", "Cf") for c in set(text))


@dataclass(frozen=True)
class Page:
    engines: Engines
    model: Loaded
    start: Job  # where the controls begin

    def draw(self) -> None:
        st.set_page_config("fastgen playground", layout="wide", initial_sidebar_state="expanded")
        st.html(results.STYLE)
        runs: dict[int, Run] = st.session_state.setdefault("runs", {})
        live = self._live()
        with st.sidebar:
            self._switches()
            self._sampling()
        st.subheader("fastgen playground", anchor=False)
        st.text(f"{self.engines.recipe.model} · {self.model.summary}")
        self._prompt(busy=live is not None, empty=not runs)
        self._refusal()
        refresh = results.draw(runs, live)
        if live:
            # A click ends this loop at its next drawing. The run goes on, and is found again.
            refresh()
            while not live.done.wait(REDRAW_SECONDS):
                refresh()
            st.rerun()

    def _switches(self) -> None:
        st.subheader("Engine", anchor=False)
        switch = partial(
            st.segmented_control, required=True, format_func=str.capitalize, width="stretch"
        )
        steps = "replay" if self.start.replay else "eager"
        switch("Decode steps", ("replay", "eager"), default=steps, key="steps")
        # Streamlit cannot disable one option of a control.
        modes = [mode for mode in MODES if mode != "sparse" or not self.model.no_sparse]
        mode = switch("Offload", modes, default=self.start.mode, key="mode")
        notes = {
            "none": "All the weights stay in memory.",
            "layers": "Layers beyond the weight budget are streamed. The text is the same.",
            "sparse": "Only the experts or neurons in use are moved. The text is the same.",
        }
        if self._density < 1:
            notes["sparse"] = (
                f"**Approximate.** Each token uses {self._density:.0%} of the MLP's neurons, "
                "so the text may differ."
            )
        st.caption(notes[str(mode)])
        if reason := self.model.no_sparse:
            st.caption(f"**Sparse is off.** {reason[0].upper()}{reason[1:]}.")

    @property
    def _density(self) -> float:
        return self.engines.recipe.settings.get("mlp_density", DEFAULT_DENSITY)

    def _sampling(self) -> None:
        """Each range stretches to hold what a flag gave."""
        args = self.start.args
        st.subheader("Sampling", anchor=False)
        most = max(min(self.model.context, 2048), args.gen_length, 2)
        st.slider("New tokens", 1, most, args.gen_length, key="gen_length")
        hottest = max(2.0, args.temperature)
        temperature = partial(st.slider, key="temperature", help="0 is greedy.")
        temperature("Temperature", 0.0, hottest, args.temperature, 0.05)
        st.slider("Top-k", 0, max(200, args.top_k), args.top_k, key="top_k", help="0 keeps all.")
        st.slider("Top-p", 0.0, 1.0, args.top_p, 0.01, key="top_p")
        # A number box would round a large seed, and send its last good value in place of a bad one.
        seed = "" if args.seed is None else str(args.seed)
        if _seed(st.text_input("Seed", seed, key="seed", placeholder="A new one each run")) is None:
            st.error(BAD_SEED)
        for field in fields(GenArgs):
            value = vars(args)[field.name]
            if field.name not in (*SLIDERS, "seed") and value != field.default:
                st.text(f"{field.name}: {value!r}")

    def _prompt(self, busy: bool, empty: bool) -> None:
        with st.form("ask", border=False):
            st.text_area(
                "Prompt",
                key="prompt",
                height=80,
                placeholder="Type a prompt",
                label_visibility="collapsed",
            )
            with st.container(horizontal=True, vertical_alignment="center"):
                button = st.form_submit_button
                button("Submit", type="primary", on_click=self._submit, disabled=busy)
                button("Stop", on_click=self._stop, disabled=not busy)
                button("Clear runs", on_click=self._clear, disabled=busy or empty)
                no_chat = not self.model.chats
                st.toggle(
                    "Chat format" + " (this model has none)" * no_chat,
                    self.start.chat and not no_chat,
                    key="chat",
                    disabled=no_chat,
                    help="Off, the model continues the text as it stands.",
                )

    def _refusal(self) -> None:
        """Under Submit, since the sidebar may be closed, or its seed out of sight."""
        slot = st.empty()
        if _seed(st.session_state["seed"]) is None:
            slot.error(f"{BAD_SEED} Correct it at the end of the sidebar.")
        elif st.session_state.get("blank"):
            slot.error(BLANK)

    def _live(self) -> Run | None:
        return next((r for r in st.session_state["runs"].values() if not r.done.is_set()), None)

    def _submit(self) -> None:
        state = st.session_state
        if self._live():  # a double click
            return
        state["blank"] = _blank(state["prompt"])
        if state["blank"] or (seed := _seed(state["seed"])) is None:
            return
        args = replace(self.start.args, seed=seed, **{name: state[name] for name in SLIDERS})
        engine = state["mode"], state["steps"] == "replay", self._density == 1
        job = Job(state["prompt"], args, state["chat"], *engine)
        assert (tab := get_script_run_ctx()) is not None
        run = Run(job, partial(runtime.get_instance().is_active_session, tab.session_id))
        runs = state["runs"]
        runs[number := max(runs, default=0) + 1] = run
        runs.pop(number - KEPT_RUNS, None)
        self.engines.submit(run)

    def _stop(self) -> None:
        if live := self._live():
            self.engines.stop(live)

    def _clear(self) -> None:
        self._stop()
        st.session_state.update(runs={}, blank=False)
