"""For torchrun: `worker.py FOLDER` scores and continues a prompt in each of FOLDER/cases.json."""

import json
import os
import sys
from pathlib import Path

from fastgen import FastGen, GenArgs


def run(folder, prompt, **settings):
    args = GenArgs(8, temperature=0, logprobs=0, ignore_eos=True)
    with FastGen.build(folder, args, "cpu", threads=1, kv_cache_tokens=256, **settings) as gen:
        (scores,), (answer,) = gen.score([prompt]), gen.generate([prompt])
    return prompt + answer.token_ids, scores + answer.logprobs


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1], "cases.json").read_text())
    results = {
        backend: {
            case: run(folder, jobs["prompt"], backend=backend, **settings)
            for case, (folder, settings) in jobs["cases"].items()
        }
        for backend in ("cpu", "reference")
    }
    Path(sys.argv[1], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
