"""What the summary says about the answers in the output, whichever run computed them."""

import json
from collections.abc import Collection
from typing import Any

from fastgen._jobs.lines import Renames


class Tally:
    def __init__(self, rename: Renames, keep: Collection[str]) -> None:
        self._rename = rename or {}
        self._keeps_a_mass = "choice_mass" in keep
        self._mass_field = self._rename.get("choice_mass", "choice_mass")
        self._signs = b'"length"', json.dumps(self._mass_field).encode()
        self._labelled, self._total_mass = 0, 0.0
        self.cut = 0

    @property
    def choice_mass(self) -> float | None:
        """The mean."""
        return self._total_mass / self._labelled if self._labelled else None

    def add(self, line: bytes) -> None:
        if not any(sign in line for sign in self._signs):  # which is quicker than parsing
            return
        row = json.loads(line)
        if "sample" in row:
            if self._has_only_a_kept_mass(row):
                row[self._mass_field] = None
            self._add_answer(row)
        else:
            for choice in row["response"]["body"]["choices"]:
                self._add_answer(choice)

    def _has_only_a_kept_mass(self, row: dict[str, Any]) -> bool:
        """A kept field gives up its name only in a line that has labels of its own."""
        displaced = self._rename.get("input_choice_mass", "input_choice_mass")
        return self._keeps_a_mass and displaced not in row

    def _add_answer(self, answer: dict[str, Any]) -> None:
        if answer.get(self._rename.get("finish_reason", "finish_reason")) == "length":
            self.cut += 1
        if isinstance(mass := answer.get(self._mass_field), float):
            self._labelled += 1
            self._total_mass += mass
