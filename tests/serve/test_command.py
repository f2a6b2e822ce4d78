import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fastgen import FastGen, FastGenError, GenArgs
from fastgen._cli.main import main
from tests.distributed import launch
from tests.serve.conftest import SETTINGS
from tests.serve.helpers import address_of, command, events, running, save_adapter
from tests.waiting import PATIENCE, until

ZMQ = ["--zmq", "--zmq-port=0", "--zmq-pub-port=0"]
PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "n": 1000}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--port=70000"], "--port"),
        (["--port=TAKEN"], "--port"),
        (["--zmq", "--zmq-port=0", "--zmq-pub-port=TAKEN"], "--zmq-pub-port"),
        (["--zmq-port=0"], "add --zmq"),
        (["--max-queue=0"], "--max-queue"),
        (["--api-key="], "API key"),
        (["--adapter=absent"], "--lora"),
        (["--zmq", "--lora=a=path", "--lora=b=path"], "--adapter"),
        (["--lora=same=path", "--served-model-name=same"], "--served-model-name"),
    ],
)
def test_a_bad_flag_is_reported_before_the_model_is_looked_for(flags, named, capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        assert main(["serve", str(tmp_path), "--port=0", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_a_missing_package_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(tmp_path), "--port=0"]) == 2
    assert "fastgen-llm[serve]" in capsys.readouterr().err


def stream_through(server, interrupt, **body):
    """Calls `interrupt` once a stream has begun, and returns all of the stream."""
    with server.http.stream("POST", PATH, json=body | {"stream": True}) as response:
        parts = response.iter_text()
        first = next(parts)
        interrupt()
        return first + "".join(parts)


def assert_sigterm_finishes_a_stream(process, server, n=4):
    body = ENDLESS | {"n": n, "stream_options": {"include_usage": True}}
    chunks = events(stream_through(server, process.terminate, **body))
    assert chunks[-1]["usage"]["completion_tokens"] == n * 250


@pytest.mark.slow
def test_it_listens_on_loopback_alone_and_finishes_on_sigterm(folder, tmp_path):
    lora = {"tuned": save_adapter(folder, tmp_path)}
    with FastGen.build(folder, lora=lora, **SETTINGS) as gen:
        (expected,) = gen.generate(["hi"], GenArgs(20, temperature=0, adapter="tuned"))
    flags = [*ZMQ, "--max-batch=4", "--served-model-name=mine", f"--lora=tuned={tmp_path}"]
    with running(folder, *flags, "--api-key=secret") as (process, server):
        sockets = psutil.Process(process.pid).net_connections()
        assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"] * 3
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = "Bearer secret"
        assert [model.id for model in server.openai("secret").models.list()] == ["mine", "tuned"]
        assert server.zmq(api_key="secret").generate("hi") == expected.text
        assert_sigterm_finishes_a_stream(process, server, n=16)
        done = launch.finish(process)
    assert done.returncode == 0 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_several_adapters_and_a_second_signal(folder, tmp_path):
    lora = [f"--lora={name}={tmp_path}" for name in "ab"]
    save_adapter(folder, tmp_path)
    with running(folder, "--max-batch=1", *lora) as (process, server):
        assert server.ask(PATH, prompt="a", model="b")["choices"]
        assert "--adapter" in server.post("/process", prompt="a").json()["error"]["message"]

        def twice():
            process.send_signal(signal.SIGINT)
            until(lambda: server.http.get("/health").status_code == 503)
            process.send_signal(signal.SIGINT)

        assert "the server was stopped" in stream_through(server, twice, **ENDLESS)[-200:]
        assert launch.finish(process).returncode == 0


@pytest.mark.slow
def test_under_torchrun(folder, gen):
    bodies = [{"prompt": "ab" * i, "temperature": 0, "logit_bias": {2: -99}} for i in range(12)]
    expected = gen.generate(
        [body["prompt"] for body in bodies], GenArgs(16, temperature=0, logit_bias={2: -99})
    )
    with running(folder, *ZMQ, "--max-batch=4", start=launch.one_node(2)) as (process, server):
        with server.send(**ENDLESS):
            until(lambda: server.metric("sequences_running"))
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda body: server.ask(PATH, **body), bodies)
        assert [answer["choices"][0]["text"] for answer in answers] == [c.text for c in expected]
        assert server.post(PATH, prompt=[999]).status_code == 400
        assert server.ask("/process", prompt="no seed")["tokens"]
        assert server.zmq().generate("ab", max_new_tokens=16, suppress_tokens=2) == expected[1].text
        server.wait_until_idle()
        assert_sigterm_finishes_a_stream(process, server)
        assert "fastgen: lost contact" not in launch.finish(process).stderr


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["signalled", "killed idle", "killed busy"])
def test_what_befalls_the_second_rank_ends_the_first(folder, fate):
    first, second = (command(folder, *ZMQ, "--max-batch=4", start=s) for s in launch.bare_nodes())
    with launch.started(first) as leader, launch.started(second) as follower:
        server = address_of(leader)
        assert server.ask(PATH, prompt="a")["choices"]
        if fate == "signalled":
            assert_sigterm_finishes_a_stream(follower, server)
            assert (leader.wait(PATIENCE), follower.wait(PATIENCE)) == (0, 0)
            return
        if fate == "killed busy":
            assert "engine has failed" in stream_through(server, follower.kill, **ENDLESS)[-200:]
        follower.kill()
        done = launch.finish(leader)
    assert done.returncode == 2 and "another rank" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("state", "on_host"), [("idle", 1), ("busy", 1), ("busy", 2)])
def test_a_frozen_rank_fails_the_clients_and_health(folder, state, on_host):
    flags = [*ZMQ, "--max-batch=4", "--rank-timeout=4"]
    first, second = (command(folder, *flags, start=s) for s in launch.bare_nodes(on_host))
    with launch.started(first) as leader, launch.started(second) as follower:
        server, freeze = address_of(leader), lambda: follower.send_signal(signal.SIGSTOP)
        assert server.ask(PATH, prompt="a")["choices"]
        if state == "busy":
            assert "engine has failed" in stream_through(server, freeze, **ENDLESS)[-200:]
        else:
            freeze()
            assert server.post(PATH, prompt="a").status_code == 503
        assert server.http.get("/health").status_code == 503
        done = launch.finish(leader)
    assert done.returncode == 2 and "did not answer in time" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_our_client_notices_a_server_that_is_killed(folder):
    with running(folder, *ZMQ, "--max-batch=1") as (process, server), server.send(**ENDLESS):
        until(lambda: server.metric("sequences_running"))
        with ThreadPoolExecutor() as pool:
            client = server.zmq()
            waiting = pool.submit(client.generate, "hi")
            until(lambda: server.metric("prompt_tokens_total") == 2 + 3)
            assert client.test()
            process.kill()
            with pytest.raises(FastGenError, match="no server answers"):
                waiting.result()


@pytest.mark.slow
def test_the_benchmark_runs(folder):
    flags = ["--clients=3", "--max-tokens=5", "--rounds=1"]
    (done,) = launch.run_together([sys.executable, "-m", "benchmarks.serve", folder, *flags])
    assert "streamed" in done.stdout and done.stdout.endswith("same texts: yes\n"), done.stderr
