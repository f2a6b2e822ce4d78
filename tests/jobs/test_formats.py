"""Every later release must open version-1, which is never to be written again.

Its model is a stand-in, since a job with nothing left to compute loads no weights.
"""

import shutil
from pathlib import Path

import pytest

from fastgen._jobs.rows import seed_of

STORED = Path(__file__).with_name("version-1")
FLAGS = "--samples=2", "--seed=3", "--keep=gold", "--stop=zz"


@pytest.mark.parametrize("lost", ["the ledger", "the last lines"])
def test_a_version_1_job_resumes(desk, lost):
    shutil.copytree(STORED, desk.folder, dirs_exist_ok=True)
    desk.model, whole = desk.folder / "model", desk.output.read_bytes()
    if lost == "the ledger":
        desk.ledger.unlink()
    else:
        desk.output.write_bytes(whole[: whole.index(b"\n") + 9])
    assert "seed was 3" in desk.refused(*FLAGS, "--seed=4")
    done = desk.run(*FLAGS)
    assert done.status == 1 and "0 new answers and 6 earlier" in done.err
    assert desk.output.read_bytes() == whole


def test_a_row_keeps_its_seed():
    assert seed_of(3, "a") == 4076288644463141637
