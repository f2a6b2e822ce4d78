"""Text for llguidance, and from it."""

import json


def literal(text: str) -> str:
    """In its dialect of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_line(complaint: str) -> str:
    """A long one quotes the grammar in its middle."""
    text = " ".join(complaint.partition("\n<")[0].split())
    return text if len(text) < 300 else f"{text[:100]} ... {text[-190:]}"
