"""Models named in place, and what an id tells about its model."""

import re
from functools import lru_cache

from turnstream.providers.demo import DemoModel
from turnstream.providers.models import Effort, Model

_NAME = re.compile(r"(anthropic|openai|ollama)/(\S+)")
NAME_FORMS = ("anthropic/ID", "openai/ID", "ollama/ID")
"""For an error that lists the models to choose from."""
_COMMON_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")


def is_named_model(name: str) -> bool:
    return named_model(name) is not None


@lru_cache(maxsize=256)
def named_model(name: str) -> Model | None:
    """The model for "demo", "anthropic/ID", "openai/ID" or "ollama/ID"; None for any other name."""
    if name == "demo":
        return DemoModel(id="demo")
    if not (match := _NAME.fullmatch(name)):
        return None
    return {"anthropic": _anthropic, "openai": _openai, "ollama": _ollama}[match[1]](match[2])


def version_of(family: str, model_id: str) -> tuple[int, int] | None:
    """(4, 5) for claude-sonnet-4-5-20250929, (5, 4) for gpt-5.4-mini; None for an id with no version of `family`."""
    match = re.search(rf"{family}-(?:[a-z]+-)?(\d\d?)(?:[.-](\d\d?))?(?![\db])", model_id)
    return (int(match[1]), int(match[2] or 0)) if match else None


def _anthropic(model_id: str) -> Model:
    version = version_of("claude", model_id) or (5, 0)
    return Model(
        api="anthropic-messages",
        id=model_id,
        context_window=200_000,
        max_tokens=16_384 if version >= (3, 7) else 4_096,
        reasoning=version >= (3, 7),
        efforts=(*_COMMON_EFFORTS, "xhigh", "max") if version >= (4, 7) else _COMMON_EFFORTS,
    )


def _openai(model_id: str) -> Model:
    version = version_of("gpt", model_id) or (0, 0)
    return Model(
        api="openai-responses",
        id=model_id,
        reasoning=(version >= (5, 0) and "chat" not in model_id) or re.match(r"o\d", model_id) is not None,
        efforts=(*_COMMON_EFFORTS, "xhigh") if version >= (5, 2) else _COMMON_EFFORTS,
    )


def _ollama(model_id: str) -> Model:
    # The smallest window that Ollama starts with. It cuts a longer prompt without saying so.
    return Model(
        api="openai-chat",
        id=model_id,
        base_url="http://127.0.0.1:11434/v1",
        context_window=4_096,
        max_tokens=2_048,
        max_tokens_field="max_tokens",
    )
