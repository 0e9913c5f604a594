"""What OpenAI's two dialects have in common."""

from typing import TypeVar

import msgspec

from turnstream.protocol.messages import File, ImageContent, Usage
from turnstream.providers.dialect import Part
from turnstream.providers.draft import token_usage

T = TypeVar("T")


class PromptDetails(Part):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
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


def usage_of(prompt: int | None, output: int | None, total: int | None, details: PromptDetails | None) -> Usage:
    """OpenAI's count of the prompt includes the cached tokens."""
    details, prompt, output = details or PromptDetails(), prompt or 0, output or 0
    # Some tokens are counted in the total alone: audio at Mistral, and thinking at xAI and Gemini.
    uncounted = max((total or 0) - prompt - output, 0)
    audio = min(uncounted, details.audio_tokens or 0)
    read, written = details.cached_tokens or 0, details.cache_write_tokens or 0
    return token_usage(
        input=prompt + audio - read - written, output=output + uncounted - audio, cache_read=read, cache_write=written
    )
