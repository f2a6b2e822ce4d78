"""The page in headless Chromium, under a user's Streamlit settings that it must not follow."""

import os
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from fastgen import FastGen, GenArgs
from tests.conftest import ROOT
from tests.playground.conftest import ENDLESS, MARKUP, command

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no chromium is on PATH")]
USER_CONFIG = """
browser.gatherUsageStats = true
client.toolbarMode = "developer"
server.baseUrlPath = "elsewhere"
theme.font = "Mine:{0}/leak.css"
"""
# Notes and blocks each attempt of the server and its workers to reach any host.
SITE = """
import sys

def hook(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open({0!r}, "a") as file:
            print(event, args, file=file)
        raise OSError("blocked by the test")

sys.addaudithook(hook)
"""
KEEP_SOCKET = """
window.WebSocket = class extends WebSocket {
    constructor(...given) { super(...given); window.socket = this }
}
"""
READABLE = """() => {
    const boxes = (within, what) =>
        [...within.querySelectorAll(what)].map(found => found.getBoundingClientRect())
    const whole = chart => {
        const [frame] = boxes(chart, "svg.marks"), figures = boxes(chart, ".role-mark text")
        const labels = [...chart.querySelectorAll(".role-axis-label text")].sort(
            (a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)
        return frame && labels.map(label => label.textContent[0]).join("") == "4321"
            && figures.length == 4 && frame.right <= innerWidth
            && figures.every(figure => figure.right <= frame.right)
            && boxes(chart, ".mark-rect path").some(bar => bar.width > 60)
    }
    const answers = boxes(document, "[class*=st-key-answer]")
    const charts = [...document.querySelectorAll("[data-testid=stVegaLiteChart]")]
    return answers.length == 4 && answers.every(box => box.width > 230 && box.right <= innerWidth)
        && charts.length == 3 && charts.every(whole)
}"""


@pytest.fixture(scope="module")
def site(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / ".streamlit").mkdir()
    (home / ".streamlit/config.toml").write_text(USER_CONFIG.format("http://127.0.0.1:1"))
    (home / "sitecustomize.py").write_text(SITE.format(str(home / "reached")))
    env = {
        "PYTHONPATH": f"{home}{os.pathsep}{ROOT}",
        "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "true",
        "STREAMLIT_SERVER_ADDRESS": "0.0.0.0",
    }
    flags = f"--max-tokens={ENDLESS}", "--ignore-eos", "--temperature=2", "--offload=layers"
    flags += ("--mlp-density=0.7",)
    expect.set_options(timeout=120_000)
    with command(folder, *flags, cwd=home, **env) as (server, url), sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield SimpleNamespace(
            browser=browser, url=url, server=psutil.Process(server.pid), reached=home / "reached"
        )
        server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.fixture
def new_tab(site):
    """Afterwards, checks all that the tabs asked for."""
    requests, blocked = [], []

    def note(route):
        requests.append(url := route.request.url)
        (route.continue_ if url.startswith(f"{site.url}/") else route.abort)()

    def open_tab():
        tab = context.new_page()
        tab.on("websocket", lambda socket: requests.append(socket.url.replace("ws", "http", 1)))
        tab.on("console", lambda said: "Security Policy" in said.text and blocked.append(said.text))
        tab.goto(site.url)
        return tab

    with site.browser.new_context(viewport={"width": 1440, "height": 1000}) as context:
        context.set_default_timeout(120_000)
        context.add_init_script(KEEP_SOCKET)
        context.route("**/*", note)
        yield open_tab
    assert requests and not blocked
    assert [url for url in requests if not url.startswith(f"{site.url}/") or "leak" in url] == []
    assert not site.reached.exists(), site.reached.read_text()


def click(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def submit(tab, number, prompt="hi"):
    tab.get_by_role("textbox", name="Prompt").fill(prompt)
    click(tab, "Submit")
    return tab.locator(f".st-key-run-{number}")


def grows(card):
    text = card.locator("code")
    expect(text).to_contain_text(re.compile("[a-z]"))
    expect(text).not_to_have_text(text.text_content())
    expect(card).to_contain_text("Running")


def test_type_submit_stream_stop_and_compare(site, new_tab, folder):
    tab = new_tab()
    expect(tab.get_by_text("ignore_eos: True")).to_be_visible()
    grows(stopped := submit(tab, 1, MARKUP))
    expect(stopped.locator("code")).to_contain_text(MARKUP)
    click(tab, "Stop")
    expect(stopped).to_contain_text(re.compile(r"Stopped · [\d,]+ tokens"))
    expect(stopped).to_contain_text(re.compile(r"tok/s\s*Memory\s*[\d,]+ MB\s*Peak\s*[\d,]+ MB"))
    expect(stopped).to_contain_text(re.compile("replay, layer offload.*moved per token", re.S))
    expect(stopped.get_by_test_id("stText")).to_have_text(MARKUP)
    assert stopped.locator("img").count() == 0
    partial = stopped.locator("code").text_content()

    length = tab.get_by_role("slider", name="New tokens")
    length.press("Home")
    for _ in range(7):
        length.press("ArrowRight")
    tab.set_viewport_size({"width": 800, "height": 600})
    refusal = tab.get_by_test_id("stMain").get_by_role("alert")
    submit(tab, 2, " \n\t\u00a0\u200b")
    expect(refusal).to_contain_text("The prompt is blank")
    tab.get_by_role("textbox", name="Seed").fill("-5")
    submit(tab, 2)
    expect(refusal).to_contain_text("The seed must be a whole number")
    expect(refusal).to_be_in_viewport(ratio=1)
    tab.get_by_role("textbox", name="Seed").fill(str(seed := 2**64 - 1))
    tab.get_by_text("Eager", exact=True).click()
    expect(eager := submit(tab, 2)).to_contain_text("Reached the limit of new tokens · 8 tokens")
    expect(eager).to_contain_text("eager, layer offload")
    expect(eager).to_be_in_viewport()
    expect(refusal).to_have_count(0)
    with FastGen.build(folder, GenArgs(8, temperature=2, seed=seed, ignore_eos=True)) as gen:
        (wanted,) = gen.chat([[{"role": "user", "content": "hi"}]])
    expect(eager.locator("code")).to_have_js_property("textContent", wanted.text)
    assert len(site.server.children()) == 1

    tab.get_by_text("Sparse", exact=True).click()
    tab.get_by_text("Chat format").click()
    expect(sparse := submit(tab, 3)).to_contain_text("moved per token")
    expect(sparse).to_contain_text(re.compile("approximate.*raw", re.S))
    assert len(site.server.children()) == 2
    expect(long := submit(tab, 4, "abcdefghi " * (ENDLESS // 20))).to_contain_text(
        re.compile(r"Reading the prompt · [1-9][\d,]* of 100,\d+ tokens")
    )
    click(tab, "Stop")
    expect(long).to_contain_text(re.compile(r"Stopped\s*Decode\s*—.*before any decode step", re.S))
    charts = tab.get_by_test_id("stVegaLiteChart")
    for width in (800, 960, 1400):
        tab.set_viewport_size({"width": width, "height": 600})
        tab.wait_for_function(READABLE)
    assert stopped.locator("code").text_content() == partial
    assert tab.get_by_text("Deploy").count() == 0
    listening = [c.laddr.ip for c in site.server.net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    click(tab, "Clear runs")
    expect(charts).to_have_count(0)
    expect(stopped).to_have_count(0)


def test_tabs_take_turns_and_one_that_is_cut_off_or_closed_gives_way(new_tab):
    first, second = new_tab(), new_tab()
    grows(running := submit(first, 1))
    expect(dropped := submit(second, 1)).to_contain_text("Waiting for its turn")
    click(second, "Stop")
    expect(dropped).to_contain_text("Stopped")
    expect(waiting := submit(second, 2)).to_contain_text("Waiting for its turn")
    first.get_by_text("Eager", exact=True).click()
    grows(running)

    # So that it stays away. Removing a route would race with the requests that it is handling.
    away = [True]
    first.route("**/_stcore/health", lambda route: route.abort() if away else route.fallback())
    first.evaluate("socket.close()")
    banner = "getComputedStyle(document.querySelector('.stApp'), '::after').content"
    first.wait_for_function(f"{banner}.includes('connection is lost')")
    grows(waiting)
    away.clear()
    expect(running).to_contain_text("Cut short by a lost connection")
    assert first.evaluate(banner) == "none"
    expect(last := submit(first, 2)).to_contain_text("Waiting for its turn")
    second.close()
    grows(last)


def test_what_cannot_run_is_not_offered_and_a_failure_shows_in_a_short_window(site, folder):
    flags = "--quantize=int8", "--max-seq-len=64", "--ignore-eos"
    with (
        command(folder, *flags) as (_, url),
        site.browser.new_context(viewport={"width": 1000, "height": 500}) as context,
    ):
        (tab := context.new_page()).goto(url)
        expect(tab.get_by_text(re.compile("Sparse is off.*quantized weights"))).to_be_visible()
        expect(tab.get_by_text("Sparse", exact=True)).to_have_count(0)
        expect(submit(tab, 1)).to_contain_text("Reached the end of the context")
        reason = submit(tab, 2, "x" * 100).get_by_text("raise --max-seq-len")
        expect(reason).to_be_in_viewport(ratio=1)
