import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer

from tests import tiny
from tests.conftest import ROOT

MARKUP = "<img src=/leak.png> ![x](/leak.png) **bold**"
ENDLESS = 200_000  # tokens, which no test has the time for


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model that mostly writes letters and `MARKUP`."""
    folder = tmp_path_factory.mktemp("playground")
    model = tiny.build_hf(
        folder, num_hidden_layers=6, intermediate_size=256, max_position_embeddings=ENDLESS
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([MARKUP])
    tokenizer.save(str(folder / "tokenizer.json"))
    likely = [*range(ord("a") + 3, ord("z") + 4), tokenizer.token_to_id(MARKUP)]
    head = model.lm_head.weight
    head[[i for i in range(len(head)) if i not in likely]] = 0
    head *= 2
    model.save_pretrained(folder)
    return folder


@contextmanager
def command(*flags, cwd=ROOT, **env):
    """A running `fastgen playground`, and its address."""
    line = [sys.executable, "-m", "fastgen", "playground", "--port=0", "--threads=1"]
    with subprocess.Popen(
        [*line, *map(str, flags)], cwd=cwd, env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
                assert (more := server.stderr.readline()), said
                said += more
            yield server, url[0]
        finally:
            server.kill()
