"""`search_tools`, with which a model finds the tools that are `on_demand`."""

import asyncio
import re
import sqlite3
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise

from cachetools import LRUCache

from turnstream.agents.calling.starting import ClaimedContext
from turnstream.agents.tools.common import GuardedTool
from turnstream.agents.tools.results import as_reply
from turnstream.agents.tools.schemas import Schema
from turnstream.protocol.tools import SEARCH_TOOLS, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject, clip

MAX_RESULTS = 10
MAX_INDEXED = 20_000
"""How many tools one agent's indexes hold together. Users who have the same tools share an index."""

_WEAKEST_SHARE = 0.25  # Of the best score. A weaker match would only take up room in every later request.
_MAX_QUERY_WORDS = 32
_MAX_TEXT_CHARS = 4_000
_FILLERS = frozenset(re.findall(r"\w+", "a an and are by for from i in is it me my of on or that the this to with"))
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_SCHEMA: JsonObject = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A few keywords for one task, or a tool's name."}},
    "required": ["query"],
}


class ToolIndex:
    """Ranks tools by their names, descriptions and parameters, with SQLite's full-text search."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self._specs, self._by_name = specs, {spec.name: spec for spec in specs}
        self._db = sqlite3.connect(":memory:", check_same_thread=False)  # One thread makes it, and another reads it.
        self._db.execute("CREATE VIRTUAL TABLE tools USING fts5(name, about, parameters, content='', tokenize=porter)")
        rows = [
            (number, _words(spec.name), _words(spec.description), _words(" ".join(islice(_prose(spec.schema), 500))))
            for number, spec in enumerate(specs)
        ]
        with self._db:
            self._db.executemany("INSERT INTO tools (rowid, name, about, parameters) VALUES (?, ?, ?, ?)", rows)

    def __del__(self) -> None:
        self._db.close()

    def search(self, query: str) -> list[ToolSpec]:
        """The best first. A query of nothing but tools' names finds just those."""
        parts = re.findall(r"[\w-]+", query[:_MAX_TEXT_CHARS])
        named = [part for part in parts if part in self._by_name]
        if len(named) == len(parts) and any("_" in name for name in named):  # A plain word may mean other tools too.
            return [self._by_name[name] for name in dict.fromkeys(named)][:MAX_RESULTS]
        names = dict.fromkeys([*(name for name in named if "_" in name), *self._ranked(query)])
        return [self._by_name[name] for name in names][:MAX_RESULTS]

    def _ranked(self, query: str) -> list[str]:
        words = list(dict.fromkeys(re.findall(r"[^\W_]+", _words(query).lower())))
        words = [word for word in words if word not in _FILLERS][:_MAX_QUERY_WORDS]
        if not words:
            return []
        rows = self._db.execute(
            "SELECT rowid, -bm25(tools, 5, 2, 1) AS score FROM tools(?) ORDER BY score DESC, rowid LIMIT ?",
            (" OR ".join(f'"{word}"' for word in words), MAX_RESULTS),  # In quotes, no word is an operator.
        ).fetchall()
        return [self._specs[number].name for number, score in rows if score >= rows[0][1] * _WEAKEST_SHARE]


def _words(text: str) -> str:
    """`listGitHubIssues` is to be found by "github" and by "issue", so its parts count too, alone and in pairs."""
    text = _UNSPACED.sub(r" \g<0> ", text[:_MAX_TEXT_CHARS])
    words = [text]
    for word in filter(_HUMP.search, re.findall(r"[A-Za-z0-9]+", text)):
        parts = _HUMP.split(word)
        words += [*parts, *(first + second for first, second in pairwise(parts) if len(parts) > 2)]
    return " ".join(words)


def _prose(schema: object) -> Iterator[str]:
    """The names, descriptions and choices of the parameters, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from _prose(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("properties", "enum") and isinstance(value, dict | list):
                yield from (name for name in value if isinstance(name, str))
            yield from [value] if key == "description" and isinstance(value, str) else _prose(value)


class Indexes:
    """Makes each index in a thread, while the model is still writing its search."""

    def __init__(self) -> None:
        self._made: LRUCache[tuple[int, ...], tuple[Sequence[ToolSpec], asyncio.Future[ToolIndex]]] = LRUCache(
            MAX_INDEXED,
            getsizeof=lambda entry: min(len(entry[0]) + 100, MAX_INDEXED),  # An empty database has a size too.
        )

    def of(self, specs: Sequence[ToolSpec]) -> asyncio.Future[ToolIndex]:
        key = tuple(map(id, specs))  # The entry keeps the specs, so no others can have their ids.
        if key not in self._made:
            self._made[key] = specs, asyncio.get_running_loop().run_in_executor(None, ToolIndex, specs)
        return self._made[key][1]


class SearchTools(GuardedTool):
    """`servers` are the names of those whose tools are on demand, and `outages` say which cannot be searched now."""

    def __init__(self, index: asyncio.Future[ToolIndex], servers: Sequence[str], outages: Sequence[str]) -> None:
        sources = f", such as those of {clip(', '.join(servers), 500)}" if servers else ""
        description = (
            f"You have more tools than you see{sources}. Search for them before you decide that you cannot do "
            "something. You can call the tools that it finds from your next answer on."
        )
        self.spec = ToolSpec(name=SEARCH_TOOLS, description=description, schema=_SCHEMA)
        self._schema, self._index, self._outages = _checker(), index, outages

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        found = (await asyncio.shield(self._index)).search(args["query"])
        names = [spec.name for spec in found]
        if isinstance(ctx, ClaimedContext):
            ctx._found_tools = names
        heading = "You can now call these tools:" if found else "No tool matches. Try other or fewer words."
        lines = [f"- {spec.name}: {clip(' '.join(spec.description.split()), 200)}" for spec in found]
        return as_reply(ToolReply(content="\n".join([heading, *lines, *self._outages]), details={"tools": names}))


@cache
def _checker() -> Schema:
    return Schema(_SCHEMA, known_sound=True)
