"""Reads a conversation and its options, for the library, the server and batch jobs alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from fastgen._base.checks import brief, flag
from fastgen._base.constraints import MAX_CHARACTERS
from fastgen._text.tools import Json, check_tools, plain, read_calls, read_choice
from fastgen._text.vocabulary import check_text
from fastgen.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXTS = {"content", "refusal", "tool_calls"}
_OWN = {"assistant": ("tool_calls", "reasoning_content"), "tool": ("tool_call_id",)}
# These label a message, or repeat its text in another form.
_IGNORED = ("type", "annotations", "parsed", "cache_control")
_UNUSED: tuple[object, ...] = (None, "", [], {})  # as API clients send back what they do not use


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None

    def fields(self) -> Json:
        """Those that it has, as a template sees them. They read as this message again."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class ChatOptions:
    """What shapes a chat's prompt beside its messages. `read_options` makes a checked one."""

    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"  # or none, required, or OpenAI's object that names a tool
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)
    date: datetime | None = None  # in place of today's. A batch job sets it, and no request can

    @property
    def shown_tools(self) -> list[Json]:
        """A model that saw tools which it may not call would write its calls as text."""
        return [] if self.tool_choice == "none" else self.tools

    def fields(self) -> Json:
        """Those that are not at their default. They read as these options again."""
        own, usual = vars(self), vars(USUAL)
        return {name: own[name] for name in OPTIONS if own[name] != usual[name]}


USUAL = ChatOptions()
OPTIONS = tuple(name for name in vars(USUAL) if name != "date")


def read_options(fields: Mapping[str, Any]) -> ChatOptions:
    """From the fields that have the options' names. One that is absent or null has its default."""
    given = vars(USUAL) | {name: fields[name] for name in OPTIONS if fields.get(name) is not None}
    check_tools(tools := plain(given["tools"], "tools", MAX_CHARACTERS))
    keywords = plain(given["chat_template_kwargs"], "chat_template_kwargs", MAX_CHARACTERS)
    if not isinstance(keywords, dict):
        raise RequestError(f"chat_template_kwargs is {brief(keywords)}: give names and values")
    return ChatOptions(
        tools,
        read_choice(given["tool_choice"], tools),
        not tools or flag("parallel_tool_calls", given["parallel_tool_calls"]),
        flag("continue_final_message", given["continue_final_message"]),
        keywords,
    )


def read_messages(messages: object) -> list[Message]:
    """A conversation that any format can start from. A format may ask for more."""
    if not isinstance(messages, list | tuple):
        raise RequestError(
            f"the conversation is of type {type(messages).__name__}: "
            'pass a list of {"role": ..., "content": ...}'
        )
    if not messages:
        raise RequestError("the conversation is empty: add a message from the user")
    result = [_read_message(item, f"message {i}") for i, item in enumerate(messages, 1)]
    if result[-1].role == "system":
        raise RequestError("the last message has the role 'system': end with one from the user")
    return result


def check_ending(last: Message, options: ChatOptions) -> None:
    if options.continue_final_message and (last.role != "assistant" or last.tool_calls):
        raise RequestError(
            "continue_final_message needs a last message of the assistant's, with no tool_calls: "
            "add one, or leave it out"
        )
    if last.role == "assistant" and not options.continue_final_message:
        raise RequestError(
            "the last message has the role 'assistant': "
            "end with one from the user, or set continue_final_message"
        )


def _read_message(item: object, what: str) -> Message:
    if not isinstance(item, Mapping) or "role" not in item or not item.keys() & _TEXTS:
        raise RequestError(f'{what} has the wrong shape: pass {{"role": ..., "content": ...}}')
    if (role := item["role"]) not in ROLES:
        raise RequestError(
            f"{what} has the role {brief(role)}: use system, user, assistant or tool"
        )
    # An earlier reply that was a refusal has its text there.
    source = "refusal" if item.get("refusal") and item.get("content") in _UNUSED else "content"
    more: Json = {}
    for key, value in item.items():
        if key in ("role", source, *_IGNORED) or value in _UNUSED:
            continue
        if key not in ("name", *_OWN.get(role, ())):
            raise RequestError(f"{what} has the field {brief(key)}: leave it out")
        is_calls = key == "tool_calls"
        more[key] = read_calls(value, what) if is_calls else check_text(value, f"{what}'s {key}")
    if isinstance(content := item.get(source), list):
        content = "\n".join(_read_part(part, what) for part in content)
    if content is None and role == "assistant":
        content = ""
    role = "system" if role == "developer" else role
    return Message(role, check_text(content, f"the content of {what}"), **more)


def _read_part(part: object, what: str) -> str:
    text = None
    if isinstance(part, Mapping) and str(part.get("type", "text")).endswith(("text", "refusal")):
        text = part.get("text", part.get("refusal"))
    if not isinstance(text, str):
        raise RequestError(f"{what} has a part that is not text: remove it")
    return text
