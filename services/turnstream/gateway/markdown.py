"""Markdown for the inspector, as a tree and never as HTML, so that the page has no markup to trust."""

import asyncio
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from turnstream.pools import Pool
from turnstream.protocol.commands import Command
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import Wire

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

MAX_CHARS = 50_000
MAX_WAITING = 8
_MAX_DEPTH = 40


class Texts(Command, frozen=True, kw_only=True):
    texts: Annotated[list[str], Meta(max_length=200)]


class Node(Wire, frozen=True, kw_only=True):
    tag: str
    children: list["Node | str"]
    url: str | None = None
    start: int | None = None
    align: str | None = None


class Parser:
    """Parses one request at a time, on a thread, so that a hard text holds up no other work of the process."""

    def __init__(self) -> None:
        self._turn, self._waiting = asyncio.Lock(), Pool("texts to parse", MAX_WAITING)

    async def parse(self, texts: list[str]) -> list[list[Node | str]]:
        if sum(map(len, texts)) > MAX_CHARS:
            raise CommandError("too_large", f"The texts have over {MAX_CHARS:,} characters. Send fewer at once.")
        with self._waiting.take():
            async with self._turn:
                return await asyncio.to_thread(lambda: [_parse(text) for text in texts])


def _parse(text: str) -> list[Node | str]:
    if any(map(_is_sparse_table, text.split("\n\n"))):
        return [Node(tag="pre", children=[text])]
    return _tree(_markdown().parse(text))


def _is_sparse_table(paragraph: str) -> bool:
    """The parser fills in the cells that a row leaves out, so a few short lines could ask for millions."""
    lines = re.split("[\r\n]+", paragraph)
    columns = max((line.count("|") for line in lines if not line.strip("|-:> \t")), default=0)
    return columns * len(lines) > len(paragraph)


@cache
def _markdown() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # Here, since most processes never need it.

    # With no raw HTML, entities or link definitions, nothing that the model wrote is hidden from its reader.
    return MarkdownIt("js-default", {"html": False}).disable(["entity", "reference"])


def _tree(tokens: Sequence["Token"]) -> list[Node | str]:
    root: list[Node | str] = []
    open_lists = [root]
    for token in tokens:
        siblings = open_lists[-1]
        if token.nesting < 0:
            open_lists.pop()
        elif token.nesting == 0:
            siblings += _leaf(token)
        elif token.hidden or len(open_lists) > _MAX_DEPTH:  # The paragraphs of a tight list are hidden.
            open_lists.append(siblings)
        else:
            siblings.append(node := _element(token))
            open_lists.append(node.children)
    return root


def _element(token: "Token") -> Node:
    url, start, style = (token.attrs.get(name) for name in ("href", "start", "style"))
    return Node(
        tag=token.tag,
        children=[],
        url=None if url is None else str(url),
        start=None if start is None else int(start),
        align=None if style is None else str(style).removeprefix("text-align:"),
    )


def _leaf(token: "Token") -> list[Node | str]:
    match token.type:
        case "inline":
            return _tree(token.children or ())
        case "image":
            return [Node(tag="img", children=[token.content] if token.content else [], url=str(token.attrs["src"]))]
        case "fence" | "code_block":
            return [Node(tag="pre", children=[token.content])]
        case "code_inline":
            return [Node(tag="code", children=[token.content])]
        case "softbreak" | "hardbreak" | "hr":
            return [Node(tag=token.tag, children=[])]
    return [token.content] if token.content else []
