"""benchmarks/host.py."""

import pytest


@pytest.mark.parametrize("text", [False, True])
def test_host_times_replayed_steps_past_a_page(folder, text):
    pytest.importorskip("triton")
    from benchmarks import host

    assert len(host.step_times(str(folder), 5, 140, text)) == 140
