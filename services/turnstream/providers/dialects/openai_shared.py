"""What OpenAI's two dialects have in common."""

from typing import TypeVar

import msgspec

from turnstream.protocol.messages import File, ImageContent, Usage
from turnstream.providers.dialects.dialect import Part
from turnstream.providers.draft import token_usage

T = TypeVar("T")


class CacheCounts(Part):
    """Every name under which a compatible server reports cached tokens, in its usage or in the prompt's details."""

    cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    num_cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def read(self) -> int:
        return (
            self.cached_tokens
            or self.prompt_cache_hit_tokens
            or self.num_cached_tokens
            or self.cache_read_input_tokens
            or 0
        )

    @property
    def written(self) -> int:
        return self.cache_write_tokens or self.cache_creation_tokens or self.cache_creation_input_tokens or 0


class PromptDetails(CacheCounts):
    audio_tokens: int | None = None


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def data_url(content: ImageContent | File) -> str:
    return f"data:{content.mime_type};base64,{content.data}"


def pdf_name(pdf: File) -> str:
    """Servers tell a file's type by its name."""
    return pdf.name if pdf.name.lower().endswith(".pdf") else f"{pdf.name}.pdf"


def stored_json(signature: str | None, shape: type[T]) -> T | None:
    """The reasoning data that a dialect kept in a signature. An imported log may hold anything there."""
    try:
        return msgspec.json.decode(signature or "", type=shape)
    except msgspec.DecodeError:
        return None


def usage_of(
    prompt: int | None, output: int | None, total: int | None, details: PromptDetails | None, beside: CacheCounts
) -> Usage:
    """OpenAI's count of the prompt includes the cached tokens. `beside` is what a server reports outside `details`."""
    details, prompt, output = details or PromptDetails(), prompt or 0, output or 0
    read, written = details.read or beside.read, details.written or beside.written
    if read + written > prompt or total == prompt + output + read + written:
        prompt += read + written  # A gateway has passed on Anthropic's count, which leaves them out.
    # Some tokens are counted in the total alone: audio at Mistral, and thinking at xAI and Gemini.
    uncounted = max((total or 0) - prompt - output, 0)
    audio = min(uncounted, details.audio_tokens or 0)
    return token_usage(
        input=prompt + audio - read - written, output=output + uncounted - audio, cache_read=read, cache_write=written
    )
