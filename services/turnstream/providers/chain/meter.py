"""The link of the chain that lets a call through, and counts it however it ends."""

import msgspec
from msgspec.structs import replace

from turnstream.engine.prompt.tokens import TOOL_FRAME_TOKENS, estimate, tokens_in
from turnstream.protocol.messages import COST_DIGITS, AssistantMessage, Usage
from turnstream.protocol.wire import encode
from turnstream.providers.draft import Draft, token_usage
from turnstream.providers.errors import ModelError
from turnstream.providers.models import Model, Price
from turnstream.providers.provider import Provider
from turnstream.providers.request import ModelRequest


class Meter:
    def __init__(self, model: Model, inner: Provider) -> None:
        self._model, self._inner = model, inner

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        draft.usage, draft._taken = Usage(), False
        if draft._payer:
            await draft._payer.admit(self._model)
        whole, worked = False, True  # A call that is cancelled has been sent, and is paid for.
        try:
            await self._inner.answer(request, draft)
            whole = True
        except Exception as error:
            # An error with a status is the server's own word that it has not served the request.
            unexplained = isinstance(error, ModelError) and error.status is None
            worked = bool(draft._writer.progress) or (draft._taken and unexplained)
            raise
        finally:
            reported, usage = draft.usage, Usage()
            try:
                usage = _checked(reported)
            finally:
                if worked and not (whole and usage.total_tokens):
                    usage = _with_estimates(usage, request, draft)
                draft.usage = priced(usage, self._model.price)
                if draft._payer:
                    draft._payer.charge(draft.usage)


def priced(usage: Usage, price: Price | None) -> Usage:
    if not price:
        return usage
    prompt = usage.input + usage.cache_read + usage.cache_write
    tiers = [tier for tier in price.tiers if prompt > tier.above_tokens]
    rates = max(tiers, key=lambda tier: tier.above_tokens) if tiers else price
    millionths = (
        usage.input * rates.input
        + usage.output * rates.output
        + usage.cache_read * (rates.input if rates.cache_read is None else rates.cache_read)
        + usage.cache_write * (rates.input if rates.cache_write is None else rates.cache_write)
    )
    return replace(usage, cost=round(millionths / 1_000_000, COST_DIGITS))


def unanswered_usage(price: Price | None, prompt_tokens: int) -> Usage:
    """The usage of a call of which only the prompt is known."""
    return priced(replace(token_usage(input=prompt_tokens, output=0), estimated=True), price)


def _checked(reported: Usage) -> Usage:
    """A provider may be the user's own code. Keep counts of the wrong type out of the log, and fill in the total."""
    usage = msgspec.convert(msgspec.to_builtins(reported), Usage)
    total = usage.input + usage.output + usage.cache_read + usage.cache_write
    return replace(usage, total_tokens=max(total, usage.total_tokens))


def _with_estimates(usage: Usage, request: ModelRequest, draft: Draft) -> Usage:
    """Add what the provider has not counted. Anthropic counts the prompt at the start, and the output at the end."""
    sent = 0 if usage.total_tokens > usage.output else _tokens_sent(request)
    streamed = _tokens_streamed(draft)
    # Tokenizers differ, so only a figure far below the estimate is taken for one from before the end.
    uncounted = streamed - usage.output if streamed > 2 * usage.output else 0
    if not (sent or uncounted):
        return usage
    return usage + replace(token_usage(input=sent, output=uncounted), estimated=True)


def _tokens_sent(request: ModelRequest) -> int:
    tools = [encode([tool.name, tool.description, tool.schema]).decode() for tool in request.tools]
    fixed = tokens_in("".join([request.system, *tools])) + TOOL_FRAME_TOKENS * len(tools)
    return fixed + sum(map(estimate, request.messages))


def _tokens_streamed(draft: Draft) -> int:
    answer = AssistantMessage(
        content=draft.content(), api="", model="", agent="", usage=Usage(), stop_reason="stop", timestamp=0
    )
    return estimate(answer) + tokens_in(draft._writer.open_arguments or "")
