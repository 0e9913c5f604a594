"""What a server's error means: judged by its status and codes first, and by its wording last."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any, Self

from turnstream.protocol.messages import ErrorKind
from turnstream.providers.errors import ModelError
from turnstream.secrecy import SECRETS

MAX_DETAIL_CHARS = 800
MAX_ERROR_BODY_BYTES = 65_536
MAX_RETRY_AFTER_MS = 30 * 86_400_000

# The status that an error stands for when it arrives inside a stream, which has none of its own.
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_argument": 400,
    "invalid-argument": 400,
    "invalid_prompt": 400,
    "validationexception": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "resource_exhausted": 429,
    "slow_down": 429,
    "throttlingexception": 429,
    "api_error": 500,
    "server_error": 500,
    "overloaded_error": 529,
}
_CONTENT_CODE = re.compile(r"image|policy|content_filter")
_OVERFLOW_CODES = {
    "context_length_exceeded",
    "exceed_context_size_error",
    "request_json_values_limit_exceeded",
    "request_too_large",
    "too_many_prompt_tokens",
}
# The model wrote something that its own server could not read. The next answer will differ.
_BAD_OUTPUT_CODES = {"tool_use_failed", "output_parse_failed"}
_QUOTA_CODE = re.compile(
    r"(?:insufficient|current|daily)_quota|_balance|spend_limit|usage_limit|billing_|budget_exceeded"
)
# Anthropic refuses an account with status 400 too, and only these codes tell that from a refusal of the request.
_ACCOUNT_CODES = {
    "claude_code_key_creator_not_member",
    "claude_code_version_too_old",
    "cmek_key_disabled",
    "cmek_key_network_blocked",
    "cmek_not_approved",
    "inference_geo_required",
    "organization_on_hold",
    "organization_type_not_supported",
    "organization_url_fetch_disabled",
    "parent_organization_required",
    "workspace_human_review_disabled",
}

# A 400 with one of these is about the configuration. Leaving out history would lose it, and mend nothing.
_SETUP_CODE = re.compile(
    r"api_key|model_not_found|failed_precondition|(?:unsupported|unknown)_(?:parameter|value|charset)|body_encoding"
)
_SETUP_WORDS = re.compile(
    r"\bmax_(?:[a-z]+_)?tokens|budget_tokens|reasoning[._]effort|thinking\.type|output_config|stream_options"
    r"|\btools[.\[]\d|schema for function|does not support (?:tools|thinking)|tool choice requires"
    r"|\btemperature\b|\btop_[pk]\b|_penalty\b|logprobs|tool_choice|response_format|service_tier|\beffort\b"
    r"|\bschemas? (?:is too|contains)|too many (?:\w+ )?tools|number of (?:tools|items is 128)"
    r"|(?:unsupported|unknown|unrecognized) (?:request )?(?:parameter|argument)",
    re.IGNORECASE,
)
# Some servers answer 400 where others answer 401 or 404. No request would fare better.
_KEY_WORDS = re.compile(r"(?:incorrect|invalid) api.key|api.key (?:is )?(?:not valid|invalid|expired)", re.IGNORECASE)
_MODEL_WORDS = re.compile(
    r"not a valid model|(?:invalid|unknown) model|model not found|supported (?:api )?model names"
    r"|\bmodel \S+ (?:does not exist|not found|has been decommissioned)|model identifier is invalid",
    re.IGNORECASE,
)
# llama.cpp answers 500 to settings that it cannot use, and to a history that the model's template refuses.
_SERVER_SETUP_WORDS = re.compile(r"requires --\w|cannot use both|unsupported param", re.IGNORECASE)
_TEMPLATE_WORDS = re.compile(r"jinja exception|raise_exception|template error|roles must\s+alternate", re.IGNORECASE)
_HISTORY_PARAMS = ("messages", "input", "prompt", "content", "url", "image", "file", "validation_error")
_HISTORY_PATH = re.compile(r"\b(?:messages|input)(?:[.\[]|', )\d")
# Servers report these as 403, 404 or 500, but the same history would meet them every time.
_CONTENT_WORDS = re.compile(
    r"(?:image|file|pdf) input|to (?:decode|load|process) (?:the )?image|input was flagged|unsupported content\[",
    re.IGNORECASE,
)

_OVERFLOW_WORDS = re.compile(
    r"context (?:length|window|size|limit)|context_(?:length|window)_exceeded|exceeds? the configured limit"
    r"|(?:prompt|input) (?:is )?too long|(?:prompt|input) token count.{0,40}exceeds|model token limit"
    r"|maximum (?:prompt|model|allowed input) length|range of input length|reduce the length of the messages"
    r"|`inputs` tokens \+|length of all messages is too long",
    re.IGNORECASE,
)
_SPEND_WORDS = re.compile(
    r"credit balance|insufficient (?:balance|credit|funds)|spend(?:ing)? limit|usage limits?\b"
    r"|(?:account|organization) has been (?:disabled|deactivated|suspended)",
    re.IGNORECASE,
)
_DAILY_QUOTA_WORDS = re.compile(r"per ?day|daily", re.IGNORECASE)

_OUTPUT_LIMIT = re.compile(
    r"max_(?:[a-z]+_)?tokens(?:: \d+ > |.{0,80}?(?:less than or equal to `?|\[1, |_len=|_tokens=))([1-9]\d{0,8})\b"
    r"|(?:supports at most|tokens you requested exceeds the model limit of) ([1-9]\d{0,8})(?: completion|$|\.)"
)
_TOOL_LIMIT = re.compile(r"\btools'? ?:.{0,60}?maximum (?:length|number of items is) ([1-9]\d{1,3})\b")
_OVER_WHOLE_RATE_LIMIT = re.compile(r"Limit:? (\d{1,12}), Requested:? (\d{1,12})")
_WINDOW = re.compile(r"(?:context length (?:is|of)|context limit: \d+ \+ \d+ >|tokens` must be <=) (\d{1,9})")
_PROMPT = re.compile(r"context limit: (\d{1,9}) \+|(\d{1,9}) (?:input|`inputs`) tokens")
_PROMPT_UNCOUNTED = re.compile(r"(?:at least|upper bound for) \d+ input tokens")  # vLLM stops at what would fit.
_TOTAL = re.compile(
    r"requested (?:about |a total of )?(\d{1,9}) tokens.{0,200}?(\d{1,9}) (?:tokens )?(?:in|for) the (?:compl|output)"
)


class Failure(Exception):
    """A failed attempt in the server's own words, which may echo the key. It never leaves this package."""

    def __init__(self, detail: str, *, kind: ErrorKind | None = None) -> None:
        super().__init__()
        self.detail = detail
        self.status: int | None = None
        self.codes: list[str] = []
        self.headers: Mapping[str, str] = {}
        self.retry_delay = ""
        self.param = ""  # The field of the request that is at fault, if the server names it.
        self._kind = kind

    @classmethod
    def from_body(cls, body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None) -> Self:
        text = body.decode(errors="replace")
        try:
            failure = cls.from_json(json.loads(text))
        except (ValueError, RecursionError):
            failure = cls(text)
        failure.status, failure.headers = status or failure.status, headers or {}
        return failure

    @classmethod
    def from_json(cls, body: Any) -> Self:
        """Read any vendor's envelope: `{error: {...}}`, `{error: "..."}`, the bare object, or a list of one."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        if not isinstance(error, dict):
            return cls(str(error))
        failure = cls(str(error.get("message") or error.get("Message") or error.get("detail") or error or ""))
        failure.param = str(error.get("param") or "")
        details = error.get("details")
        for part in [error, *(details if isinstance(details, list) else [details])]:
            if isinstance(part, dict):
                failure._note(part)
        return failure

    def _note(self, part: dict[str, Any]) -> None:
        for name in ("code", "error_code", "reason", "type", "status"):
            if re.fullmatch(r"[45]\d\d", code := str(part.get(name) or "").lower()):
                self.status = int(code)
            elif code:
                self.codes.append(code)
        # Gemini names the quota and the wait in details, and OpenRouter the upstream's error in metadata.
        if _DAILY_QUOTA_WORDS.search(str(part.get("violations", ""))):
            self.codes.append("daily_quota")
        self.retry_delay = str(part.get("retryDelay", self.retry_delay)).removesuffix("s")
        if isinstance(metadata := part.get("metadata"), dict) and metadata.get("raw"):
            self.detail += f": {metadata['raw']}"

    def as_error(self, called: str) -> ModelError:
        """The failure as it may be shown and logged: on one line, bounded, and without secrets."""
        detail = SECRETS.remove_from_error(self.detail)[:MAX_DETAIL_CHARS]
        detail = " ".join("".join(char if char.isprintable() else " " for char in detail).split())
        kind, remedy = self.verdict()
        with_status = f" with status {self.status}" if self.status else ""
        message = f"The model call to {called} failed{with_status}: {detail.rstrip('.') or 'no reason given'}. {remedy}"
        status = self._implied_status()
        # Such a refusal may be of one agent's tool schema, which says nothing about the calls of other agents.
        of_this_request = kind == "final" and status in (400, 422) and remedy == _REMEDIES[kind]
        no_such_model = "model_not_found" in self.codes or self._says(_MODEL_WORDS)
        unavailable = False if of_this_request and not no_such_model else None
        return ModelError(kind, message, retry_after_ms=self.retry_after_ms(), status=status, unavailable=unavailable)

    def _implied_status(self) -> int | None:
        return self.status or next(filter(None, map(_status_of, self.codes)), None)

    def verdict(self) -> tuple[ErrorKind, str]:
        """The kind of error, and its remedy."""
        status = self._implied_status()
        if self._kind:
            return self._kind, _REMEDIES[self._kind]
        if self._out_of_quota(status):
            return "final", "Check the account's credit and limits."
        if _ACCOUNT_CODES.intersection(self.codes):
            return "final", "Check the account's settings at the provider."
        kind = self._kind_for(status)
        bad_key = status in (401, 403) or any("api_key" in code for code in self.codes) or self._says(_KEY_WORDS)
        if kind == "final" and bad_key:
            return kind, "Check the key in the model's api_key_env, and what it may use."
        return kind, _REMEDIES[kind]

    def _out_of_quota(self, status: int | None) -> bool:
        names_no_wait = self.retry_after_ms() is None
        if status == 402:
            return names_no_wait
        return bool(
            any(map(_QUOTA_CODE.search, self.codes))
            or (status in (400, 429) and names_no_wait and _SPEND_WORDS.search(self.detail))
            or ("resource_exhausted" in self.codes and _DAILY_QUOTA_WORDS.search(self.detail))
        )

    def _kind_for(self, status: int | None) -> ErrorKind:
        should_retry = self.headers.get("x-should-retry")
        if status == 413 or _OVERFLOW_CODES.intersection(self.codes):
            return "overflow"
        if status in (None, 400, 422, 500) and _OVERFLOW_WORDS.search(self.detail):
            return "overflow"
        if (over := _OVER_WHOLE_RATE_LIMIT.search(self.detail)) and int(over[2]) > int(over[1]) > 0:
            return "overflow"  # No wait would help a request that is larger than the limit for a whole minute.
        if should_retry == "true" or _BAD_OUTPUT_CODES.intersection(self.codes):
            return "transient"
        if status in (None, 400, 403, 404, 422, 500) and _CONTENT_WORDS.search(self.detail):
            return "rejected"
        if any(map(_SETUP_CODE.search, self.codes)):
            return "final"
        if status in (400, 422):
            of_a_setting = self.param and not self.param.startswith(_HISTORY_PARAMS) and self.param.isidentifier()
            return "final" if of_a_setting or self._says(_SETUP_WORDS, _KEY_WORDS, _MODEL_WORDS) else "rejected"
        if status == 500 and self._says(_SERVER_SETUP_WORDS):
            return "final"
        if status == 500 and _TEMPLATE_WORDS.search(self.detail):
            return "rejected"
        may_pass = status is None or status in (402, 408, 409, 429) or status >= 500
        return "transient" if may_pass and should_retry != "false" else "final"

    def _says(self, *wordings: re.Pattern[str]) -> bool:
        # A complaint about a message may quote it, and so hold any words.
        own_words = _HISTORY_PATH.split(self.detail, 1)[0]
        return any(wording.search(own_words) for wording in wordings)

    def retry_after_ms(self) -> int | None:
        after = self.headers.get("retry-after", "")
        for text, unit_ms in ((self.headers.get("retry-after-ms", ""), 1), (after, 1000), (self.retry_delay, 1000)):
            if re.fullmatch(r"\d{1,30}(\.\d+)?", text):
                return min(math.ceil(float(text) * unit_ms), MAX_RETRY_AFTER_MS)
        try:
            date = email.utils.parsedate_tz(after)
            wait_s = email.utils.mktime_tz(date) - time.time() if date else None
        except (ValueError, OverflowError):
            return None
        return None if wait_s is None else min(max(math.ceil(wait_s * 1000), 0), MAX_RETRY_AFTER_MS)

    def output_limit(self) -> int | None:
        """The most tokens that this model may be asked for, whatever the prompt, if the server names that."""
        return None if _WINDOW.search(self.detail) else _number(_OUTPUT_LIMIT, self.detail)

    def tool_limit(self) -> int | None:
        return _number(_TOOL_LIMIT, self.detail)

    def allowance_that_fits(self) -> int | None:
        """If the window is too small for the output allowance rather than for the prompt, the allowance that fits."""
        if self.status not in (None, 400, 422) or not (window := _number(_WINDOW, self.detail)):
            return None
        if _PROMPT_UNCOUNTED.search(self.detail):
            return window // 4
        total = _TOTAL.search(self.detail)
        if not (prompt := int(total[1]) - int(total[2]) if total else _number(_PROMPT, self.detail)):
            return _number(_OUTPUT_LIMIT, self.detail)
        # A prompt that fills most of the window needs compacting, whatever the allowance.
        return window - prompt if prompt <= window * 3 // 4 else None


_REMEDIES: dict[ErrorKind, str] = {
    "transient": "Try again; if it lasts, check the server and the model's base_url.",
    "overflow": "Compact the session or send less, and check the model's context_window.",
    "rejected": "Change what was sent, or the model's settings.",
    "final": "Check the model's api, base_url, id and other settings.",
}


def _status_of(code: str) -> int | None:
    return _STATUS_OF_CODE.get(code) or (400 if _CONTENT_CODE.search(code) else None)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[match.lastindex or 0]) if match else None
