"""Makes sure that every node reads the same model."""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastgen._checkpoint import locate
from fastgen._cluster.recipe import Recipe
from fastgen._jobs import fingerprint
from fastgen._jobs.job import Job
from fastgen.config import GenArgs
from fastgen.errors import CheckpointError

if TYPE_CHECKING:
    from fastgen.generate import FastGen


def matching(recipe: Recipe, folder: Path) -> Recipe:
    """`recipe`, for ranks whose files must equal those that this process has in `folder`."""
    recipe = recipe.checked()
    return replace(recipe, host=partial(_compare, recipe, _files(recipe, folder)))


def compare_ranks(recipe: Recipe, gen: "FastGen") -> None:
    """Halves of two different models would give nonsense, and no error."""
    files = sorted(_files(recipe, locate(recipe.model, progress=False)).items())
    complaint = f"the nodes have different copies of {recipe.model}: give each the same files"
    gen._ranks.check_equal(zlib.crc32(repr(files).encode()), complaint)


def _compare(recipe: Recipe, expected: dict[str, str], gen: "FastGen") -> object:
    def check() -> None:
        found = _files(recipe, locate(recipe.model, progress=False))
        if differences := sorted(found.items() ^ expected.items()):
            raise CheckpointError(
                f"there is another copy of {recipe.model} ({differences[0][0]} differs): "
                "give every node the files that this one has"
            )

    gen._ranks.together(check)
    return recipe.host(gen)


def _files(recipe: Recipe, folder: Path) -> dict[str, str]:
    job = Job(model="", input="", args=GenArgs(), engine=recipe.settings)
    return fingerprint.of_model(job, folder)
