"""In a workspace, a large result joins the conversation as a preview and its path in `/results`.

That is decided once, when the turn ends, so that every later request has the same words. The whole result is in its
`tool_execution_end`, of which `/results` is a view.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.tokens import clip_tokens, tokens_in
from turnstream.engine.state import Call, Run, State
from turnstream.engine.step import Step
from turnstream.protocol.files import FILE_TOOLS, RESULTS
from turnstream.protocol.messages import Content, TextContent, UserMessage

MAX_WHOLE_CHARS = 20_000
PREVIEW_TOKENS = 500
REPORT = "report"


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
    return _within(limit, content, result_name(call.result_seq, call.name))


def as_delivered(state: State, policy: Policy, message: UserMessage) -> UserMessage:
    """A sub-agent's report from the background is a result too. Its `message_start`, the last event, has all of it."""
    if not (policy.workspace and is_report(state, message)):
        return message
    return replace(message, content=_within(policy.result_limit, message.content, result_name(state.seq, REPORT)))


def is_report(state: State, message: UserMessage) -> bool:
    return (message.metadata or {}).get("childId") in state.child_ids


def _within(limit: int, content: list[Content], file_name: str) -> list[Content]:
    if len(text := whole_text(content)) <= MAX_WHOLE_CHARS and tokens_in(text) <= limit:
        return content
    notice = (
        f"[This result has {len(text):,} characters, and only its start and end follow. All of it is in the file "
        f"{RESULTS}/{file_name} for you to use with search_files and read_file.]"
    )
    preview = TextContent(text=f"{notice}\n{clip_tokens(text, min(PREVIEW_TOKENS, limit // 2))}")
    return [preview, *(block for block in content if not isinstance(block, TextContent))]


def whole_text(content: Iterable[Content]) -> str:
    return "\n".join(block.text for block in content if isinstance(block, TextContent))


def result_name(seq: int, tool_name: str) -> str:
    return f"{seq:07}-{re.sub(r'[^A-Za-z0-9_-]', '_', tool_name[:64])}.txt"
