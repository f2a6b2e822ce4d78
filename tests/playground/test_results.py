from streamlit.testing.v1 import AppTest

from fastgen import GenArgs, PhaseStats, Stats
from fastgen._playground import chart
from fastgen._playground.engines import Run
from fastgen._playground.messages import Job
from tests.playground.conftest import MARKUP


def test_rates_join_the_decode_phases_and_leave_out_empty_ones():
    phases = [
        ("prefill", 0, 1),
        ("warmup", 0, 5),
        ("graph", 9, 1),
        ("eager", 1, 1),
        ("total", 8, 8),
    ]
    assert chart.rates(Stats([PhaseStats(*p) for p in phases])) == {"Decode": 5, "Total": 1}


def test_a_prompt_an_answer_and_an_error_are_plain_text():
    def page(run):
        from fastgen._playground import results

        results.draw({1: run}, None)

    text = f"\n    {MARKUP}\n"
    run = Run(Job(MARKUP, GenArgs(seed=0)), state="failed", text=text, error=f"no {MARKUP}")
    app = AppTest.from_function(page, args=(run,), default_timeout=120).run()
    assert not app.exception
    assert [element.value for element in app.text] == [MARKUP, f"no {MARKUP}"]
    assert [element.value for element in app.code] == [text]
    assert not any("leak" in element.value for element in (*app.markdown, *app.caption, *app.error))
