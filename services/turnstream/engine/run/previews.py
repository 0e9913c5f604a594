"""In a workspace, a large result joins the conversation as a preview and its path in `/results`.

That is decided once, when the turn ends, so that every later request has the same words. The whole result is in its
`tool_execution_end`, of which `/results` is a view.
"""

import re
from collections.abc import Iterable

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.tokens import clip_tokens, tokens_in
from turnstream.engine.state import Call, Run
from turnstream.engine.step import Step
from turnstream.protocol.files import FILE_TOOLS, RESULTS
from turnstream.protocol.messages import Content, TextContent

MAX_WHOLE_CHARS = 20_000
PREVIEW_TOKENS = 500


def prepare(step: Step, policy: Policy) -> None:
    """Before an answer's calls begin. The api service may be the one to end them, and it does not know the agent."""
    if (tokens := policy.result_limit if policy.workspace else None) != step.run.whole_result_tokens:
        step.note(notes.FileToolsOffered(result_tokens=tokens))


def as_shown(run: Run, call: Call) -> list[Content]:
    """The file tools bound their own results. A preview of a page would send the model round in a circle."""
    assert call.result
    content, limit = call.result.content, run.whole_result_tokens
    if limit is None or call.name in FILE_TOOLS:
        return content
    if len(text := whole_text(content)) <= MAX_WHOLE_CHARS and tokens_in(text) <= limit:
        return content
    notice = (
        f"[This result has {len(text):,} characters, and only its start and end follow. All of it is in the file "
        f"{RESULTS}/{result_name(call.result_seq, call.name)} for you to use with search_files and read_file.]"
    )
    preview = TextContent(text=f"{notice}\n{clip_tokens(text, min(PREVIEW_TOKENS, limit // 2))}")
    return [preview, *(block for block in content if not isinstance(block, TextContent))]


def whole_text(content: Iterable[Content]) -> str:
    return "\n".join(block.text for block in content if isinstance(block, TextContent))


def result_name(seq: int, tool_name: str) -> str:
    return f"{seq:07}-{re.sub(r'[^A-Za-z0-9_-]', '_', tool_name[:64])}.txt"
