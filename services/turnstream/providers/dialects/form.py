"""The form of a request: the choices on which servers of one dialect differ, and how a refusal changes them.

The same conversation can be sent in any form. A call begins with the form that its model last accepted. If the
server refuses it and says what it dislikes, the call is sent again in another form.
"""

import re
from collections.abc import Iterator
from typing import Literal, get_args
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from turnstream.providers.dialects.failures import Failure
from turnstream.providers.models import Effort, Model, nearest_effort
from turnstream.providers.names import version_of
from turnstream.providers.request import ModelRequest

# Fields that a request can do without, and the words by which a server may name each.
_OPTIONAL_FIELDS = {
    "stream_options": r"stream_options|include_usage",
    "cache_control": r"cache_control",
    "display": r"display",
    "include": r"include|encrypted content",
    "summary": r"reasoning[. ]summar(?:y|ies)",
    "phase": r"phase",
    "strict": r"strict",
    "extra_content": r"extra_content",
    "reasoning_content": r"reasoning_content",
    "reasoning_details": r"reasoning_details",
    "reasoning": r"reasoning",
}
_NOT_TAKEN = (
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not (?:permitted|allowed|enabled)|extra.forbidden"
    r"|additional propert|must be verified"
)
_CALL_ID = r"(?:tool.?call|tool.?use|call)(?:s(?:\[\d+\]|\.\d+))?.?ids?\b"
_BAD_ID = r"length|too long|pattern|characters|alphanumeric|format|a-z|invalid|not a valid"
_ROLE_ORDER = (
    r"(?:must|should)\s+alternate|unexpected role 'user' after role 'tool'|(?:successive|consecutive) (?:user|'user)"
    r'|multiple "user" roles|alternate between'
)
_NO_SYSTEM_ROLE = r"system (?:role|message|prompt|instruction)|support 'system'|developer instruction"


class Form(Struct, frozen=True, kw_only=True):
    max_tokens_field: str
    thinking_mode: Literal["adaptive", "enabled"]
    efforts: tuple[Effort, ...]
    tools_need_no_effort: bool = False
    signs_calls: bool = False  # The first call of each answer carries a signature, as Gemini demands.
    phases: bool = False  # Each earlier answer says whether it was final.
    instructions_as_input: bool = False  # From GPT-6.2 on, the field `instructions` is never cached.
    output_limit: int | None = None
    tool_limit: int | None = None
    left_out: frozenset[str] = frozenset()  # Those of the optional fields that the server does not know.
    rewrites_own_ids: bool = False  # Even the call ids that this model made are put into the safe form.
    id_length: int | None = None  # Every call id has exactly so many letters and digits.
    alternates: bool = False  # The user speaks only after an answer.
    system_as_user: bool = False
    blank_reasoning: str | None = None  # If set, every answer has `reasoning_content`: this, where it had none.
    blank_content: str | None = None  # The content of an answer that has only calls.
    names_results: bool = False

    def effort(self, model: Model, request: ModelRequest) -> Effort | None:
        """The effort to send, or None to leave the choice to the server."""
        if request.tools and self.tools_need_no_effort:
            return "none"
        return nearest_effort(request.thinking_level, self.efforts) if model.reasoning else None

    def max_tokens(self, request: ModelRequest) -> int:
        return min(request.max_tokens, self.output_limit or request.max_tokens)

    def optional(self, name: str, value: object) -> dict[str, object]:
        """The field, unless the server has refused it."""
        return {} if name in self.left_out else {name: value}


def first_form(model: Model) -> Form:
    """The form that the model's settings, id and address suggest."""
    gpt = version_of("gpt", model.id) or (0, 0)
    new_gpt = gpt >= (5, 4)
    # Claude is adaptive from 4.6 on. Servers that only imitate its API know the older mode.
    adaptive = "claude" in model.id and (version_of("claude", model.id) or (5, 0)) >= (4, 6)
    # DeepSeek and Ollama ignore the newer name without a word, so no refusal would ever correct it.
    address = urlsplit(model.base_url)
    older_name = address.hostname == "api.deepseek.com" or address.port == 11434
    chosen = "max_tokens_field" in model.model_fields_set
    return Form(
        max_tokens_field="max_tokens" if older_name and not chosen else model.max_tokens_field,
        thinking_mode=model.thinking_mode or ("adaptive" if adaptive else "enabled"),
        efforts=tuple(model.efforts),
        tools_need_no_effort=model.api == "openai-chat" and new_gpt and model.id.startswith("gpt-"),
        signs_calls=model.id.removeprefix("models/").startswith("gemini-"),
        phases=new_gpt,
        instructions_as_input=gpt >= (6, 2),
    )


def other_forms(form: Form, refusal: Failure, sent_effort: Effort | None) -> Iterator[Form]:
    """The forms that this refusal may be asking for, the likeliest first."""
    if refusal.status not in (None, 400, 422, 500):
        return
    words = f"{refusal.param} {refusal.detail}"

    def says(*patterns: str) -> bool:
        return all(re.search(pattern, words, re.IGNORECASE) for pattern in patterns)

    if limit := refusal.output_limit():
        yield replace(form, output_limit=min(limit, form.output_limit or limit))
    if limit := refusal.tool_limit():
        yield replace(form, tool_limit=limit)
    if says(_ROLE_ORDER):
        yield replace(form, alternates=True)
    if says(_CALL_ID, _BAD_ID):
        length = re.search(r"(?:a length of|exactly) ([89]|[1-5]\d)\b", words)
        if not length:
            yield replace(form, rewrites_own_ids=True)
        yield replace(form, id_length=int(length[1]) if length else 9)
    if says(r"thinking\.type|adaptive") and not says(r"\bdisplay\b"):
        yield replace(form, thinking_mode="enabled" if form.thinking_mode == "adaptive" else "adaptive")
    if says(r"effort|output_config"):
        yield from _other_efforts(form, words, sent_effort)
    if says(_NOT_TAKEN):
        if says(r"max_(?:completion_)?tokens"):
            other = "max_tokens" if form.max_tokens_field == "max_completion_tokens" else "max_completion_tokens"
            yield replace(form, max_tokens_field=other)
        for name, pattern in _OPTIONAL_FIELDS.items():
            if says(rf"\b(?:{pattern})\b"):
                yield replace(form, left_out=form.left_out | {name})
        if says(_NO_SYSTEM_ROLE):
            yield replace(form, system_as_user=True)
        if says(r"\breasoning\b|support thinking") and not says("effort"):
            yield replace(form, efforts=())
    elif says("reasoning_content"):
        # DeepSeek takes an empty text. Moonshot counts that as missing.
        blank = "" if form.blank_reasoning is None else " "
        yield replace(form, blank_reasoning=blank, left_out=form.left_out - {"reasoning_content"})
        yield replace(form, left_out=form.left_out | {"reasoning_content"})
    if says("thought.?signature", "missing"):
        yield replace(form, signs_calls=True)
    if says(r"\bcontent\b", r"\bnull\b|\bnone(?:type)?\b|valid string"):
        yield replace(form, blank_content="")
    if says(r"function_response\.name|role.{0,12}tool.{0,40}\bname\b"):
        yield replace(form, names_results=True)


def guessed_forms(form: Form) -> list[Form]:
    """The forms that strict servers most often want of a history, the mildest first. None of them loses anything."""
    plain = replace(form, alternates=True, blank_content="")
    return [plain, replace(plain, blank_reasoning=" "), replace(plain, id_length=9)]


def _other_efforts(form: Form, words: str, sent: Effort | None) -> Iterator[Form]:
    named = tuple(effort for effort in get_args(Effort) if re.search(rf"\b{effort}\b", words))
    if re.search(r"\btools\b", words) and sent != "none":
        yield replace(form, tools_need_no_effort=True)
    # Most servers list the efforts that they do take. Some name only the one that they refuse.
    others = tuple(effort for effort in named if effort != sent)
    if not others and named:
        others = tuple(effort for effort in form.efforts if effort != sent)
    yield replace(form, efforts=others, tools_need_no_effort=False)
