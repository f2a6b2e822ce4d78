"""The variants that benchmarks/gpu.py times, rehearsed on the CPU."""

import json

from benchmarks import gpu
from tests.interpreter import needs_interpreter


@needs_interpreter
def test_each_variant_is_timed_against_the_plain_model(folder, tmp_path, monkeypatch, capsys):
    def in_this_process(parts, arguments, share):
        outcome = {"failure": None, "seconds": 0, "output": "", "rows": []}
        if arguments[-1].removeprefix("--only=") in gpu.VARIANTS:
            assert gpu.main([*arguments[2:], f"--json={tmp_path}/part.json"]) == 0
            outcome |= json.loads((tmp_path / "part.json").read_text())
        return outcome

    monkeypatch.setattr(gpu.Parts, "time", in_this_process)
    flags = "--device=cpu --batch-sizes=2 --prompt-length=4 --output-length=2 --rounds=1 --tests"
    paths = [f"--model={folder}", f"--json={tmp_path}/a.json"]
    assert gpu.main([*flags.split(), *paths, "--variants", *gpu.VARIANTS[1:]]) == 0
    parts = json.loads((tmp_path / "a.json").read_text())["parts"]
    for name in gpu.VARIANTS:
        (row,) = parts[name]["rows"]
        assert row["decode_tokens_per_s"] > 0 and row["prefill_tokens_per_s"] > 0
    assert capsys.readouterr().out.count("x plain)") == 2 * len(gpu.VARIANTS)
