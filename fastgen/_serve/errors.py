"""Why a request gets no answer."""

from fastgen.errors import FastGenError


class Refusal(FastGenError):
    """An error with an HTTP status of its own. A RequestError's is 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
