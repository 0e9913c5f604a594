"""A model's answer: opened, and then closed as good, failed or aborted."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.request import Part
from turnstream.engine.prompt.size import measure
from turnstream.engine.run import calls, inputs, outputs, previews, recording, summaries
from turnstream.engine.state import NO_USAGE
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import (
    AssistantContent,
    AssistantMessage,
    ErrorKind,
    Incomplete,
    ModelFailure,
    ProviderStep,
    StopReason,
    ToolCall,
    Usage,
    text_of,
)
from turnstream.protocol.wire import clip


class Failure(Struct, frozen=True):
    kind: ErrorKind
    message: str
    retry_after_ms: int | None = None
    code: ev.FailureCode = "model_error"
    ask_again: bool = False  # At once, since a healthy model has yet to be asked, or the refusal's cause is gone.
    culprits: frozenset[Part] = frozenset()  # What trial requests have shown to be the cause of a refusal.
    incomplete: Incomplete | None = None


class Answer(Struct, frozen=True):
    """What came of a model call, whole or not."""

    content: Sequence[AssistantContent] = ()
    usage: Usage = NO_USAGE
    stop_reason: Literal["stop", "length", "toolUse", "paused", "refused"] = "stop"
    binding: str | None = None
    failure: Failure | None = None
    given_by: tuple[str, str] | None = None  # The api and the model. A fallback's differ from those announced.
    fixed_tokens: int | None = None  # The estimate for the instructions and tools that were sent.
    other_usage: Usage = NO_USAGE  # Of trials, and of models that failed before this one was asked.
    request: bytes | None = None  # What was sent, if it is to be recorded.
    provider_steps: Sequence[ProviderStep] = ()
    passed_over: Sequence[ModelFailure] = ()


NOTHING = Answer()
_NEGLIGIBLE_TOKENS = 32
_QUOTED_CHARS = 1_000
_NESTED_ID = re.compile(r"/\d+$")


def begin(step: Step, api: str, model: str, agent_version: str | None) -> None:
    message = AssistantMessage(
        content=[],
        api=api,
        model=model,
        agent=step.run.agent,
        agent_version=agent_version,
        usage=NO_USAGE,
        stop_reason="pending",
        timestamp=step.now_ms,
    )
    step.emit(ev.MessageStart(message=message))


def finish(
    step: Step, policy: Policy, answer: Answer, check: calls.Check, output: outputs.OutputReader | None = None
) -> None:
    _note_costs(step, answer)
    if step.run.abort:
        abandon(step, "Aborted.", answer)
    elif answer.failure:
        fail(step, policy, answer.failure, answer)
    else:
        _take(step, policy, answer, check, output)


def _take(step: Step, policy: Policy, answer: Answer, check: calls.Check, output: outputs.OutputReader | None) -> None:
    """Go on from an answer that has arrived. Unless the agent allows it, an incomplete one fails its inputs."""
    incomplete = why_incomplete(answer)
    # A part of a number or of a text would pass as typed output.
    unusable = incomplete if output or not policy.allows_incomplete else None
    if unusable == "empty":
        previous = step.state.context[-1].message
        repeated = isinstance(previous, AssistantMessage) and previous.incomplete == "empty"
        failure = Failure("final", _shortfall(unusable, ""), ask_again=not repeated, incomplete=unusable)
        fail(step, policy, failure, answer)
        return
    reason = answer.stop_reason
    message = _close(
        step, answer, "stop" if reason == "paused" or reason == "refused" else reason, incomplete=incomplete
    )
    if attempt := step.run.retry_attempt:
        step.emit(ev.AutoRetryEnd(success=True, attempt=attempt))
    if message.tool_calls:
        previews.prepare(step, policy)
    calls.start(step, message, check)
    if unusable:
        calls.end_turn(step)
        end_loop(step)
        inputs.finish(step, "failed", _shortfall(unusable, message.text), "model_error")
    elif output and not message.paused:
        outputs.take(step, message, output)


def why_incomplete(answer: Answer) -> Incomplete | None:
    """An answer with calls, or a paused one, is not the last, and so need not be whole."""
    if answer.stop_reason == "paused" or any(isinstance(block, ToolCall) for block in answer.content):
        return None
    if answer.stop_reason == "length" or answer.stop_reason == "refused":
        return answer.stop_reason
    return None if text_of(answer.content).strip() else "empty"


def _shortfall(incomplete: Incomplete, text: str) -> str:
    match incomplete:
        case "length" if text.strip():
            return "The answer was cut off by the output limit. Raise the model's max_tokens, or ask for less."
        case "length":
            return "The model reached its output limit before it answered. Raise max_tokens, or lower thinking_level."
        case "refused":
            return f"The model refused: {clip(text.strip(), _QUOTED_CHARS) or 'it gave no reason.'}"
        case "empty":
            return "The model's answer had no text. Ask again, or set allow_incomplete if the agent may stay silent."


def _note_costs(step: Step, answer: Answer) -> None:
    known = step.state.fixed_tokens
    if answer.fixed_tokens is not None and abs(answer.fixed_tokens - known) > known // 20 + _NEGLIGIBLE_TOKENS:
        step.note(notes.FixedPartMeasured(tokens=answer.fixed_tokens))
    if answer.other_usage != NO_USAGE:
        step.note(notes.Spent(usage=answer.other_usage))


def abandon(step: Step, reason: str, partial: Answer = NOTHING) -> None:
    """Close the answer as aborted, and its turn with it. It never reaches the model again."""
    _close(step, partial, "aborted", reason)
    calls.end_turn(step)


def abandon_interrupted(step: Step, policy: Policy) -> None:
    """A worker that was shut down has logged what its call used. Of a lost one's, only the prompt is known."""
    usage = NO_USAGE
    if step.run.losses and policy.lost_call_usage:
        usage = policy.lost_call_usage(measure(step.state, policy).total)
    abandon(step, "Interrupted: the answer is asked for again.", Answer(usage=usage))


def fail(step: Step, policy: Policy, failure: Failure, partial: Answer = NOTHING) -> None:
    """Close the answer as an error, and go on to a retry, a compaction or the input's failure."""
    run = step.run
    closed = _close(step, partial, "error", failure.message, failure.kind, failure.incomplete)
    calls.end_turn(step)
    for what in sorted({part.what for part in failure.culprits}):
        seqs = sorted(part.seq for part in failure.culprits if part.what == what)
        step.emit(
            ev.ContextWithheld(seqs=seqs, what=what, error_message=failure.message, api=closed.api, model=closed.model)
        )
    attempt = run.retry_attempt + 1
    if (delay_ms := _retry_delay_ms(step, policy, failure)) is not None:
        end_loop(step, will_retry=True)
        step.emit(
            ev.AutoRetryStart(
                attempt=attempt,
                max_attempts=max(attempt, policy.max_retries),
                delay_ms=delay_ms,
                error_message=failure.message,
            )
        )
        return
    end_loop(step)
    end_retries(step, failure.message)
    if failure.kind == "overflow":
        summaries.recover_from_overflow(step, policy, failure.message)
    else:
        error = failure.message
        if (wait_ms := failure.retry_after_ms or 0) > policy.max_delay_ms:
            setting = "retry.max_delay_ms" if policy.retry_for_ms is None else "what is left of retry.for_s"
            error += f" The server asked for a wait of {wait_ms / 1000:,.0f} s, which is more than {setting}."
        inputs.finish(step, "failed", error, failure.code)


def _retry_delay_ms(step: Step, policy: Policy, failure: Failure) -> int | None:
    attempt = step.run.retry_attempt + 1
    if failure.ask_again and attempt <= policy.max_retries + policy.fallbacks + 1:
        return 0
    if failure.kind != "transient":
        return None
    failing_ms = step.now_ms - step.run.failing_since if attempt > 1 else 0
    return policy.retry_delay_ms(attempt, failure.retry_after_ms, step.chance, failing_ms)


def end_loop(step: Step, *, will_retry: bool = False) -> None:
    if step.run.phase != "outside":
        step.emit(ev.AgentEnd(messages=list(map(inputs.as_repeated, step.run.messages)), will_retry=will_retry))


def end_retries(step: Step, error: str) -> None:
    if attempt := step.run.retry_attempt:
        step.emit(ev.AutoRetryEnd(success=False, attempt=attempt, final_error=error))


def _close(
    step: Step,
    answer: Answer,
    stop_reason: StopReason,
    error: str | None = None,
    kind: ErrorKind | None = None,
    incomplete: Incomplete | None = None,
) -> AssistantMessage:
    assert step.run.answer
    api, model = answer.given_by or (step.run.answer.api, step.run.answer.model)
    message = replace(
        step.run.answer,
        api=api,
        model=model,
        content=_with_distinct_ids(answer.content, step.run.answer_seq),
        usage=answer.usage,
        stop_reason=stop_reason,
        binding=answer.binding,
        request_hash=recording.record(step, answer.request) if answer.request else None,
        error_message=error,
        error_kind=kind,
        incomplete=incomplete,
        paused=stop_reason == "stop" and answer.stop_reason == "paused",
        provider_steps=list(answer.provider_steps) or None,
        passed_over=list(answer.passed_over) or None,
    )
    step.emit(ev.MessageEnd(message=message))
    return message


def _with_distinct_ids(content: Sequence[AssistantContent], seq: int) -> list[AssistantContent]:
    """Providers leave call ids out and repeat them. An id that could be a nested call's is replaced too."""
    blocks, seen = [], {""}
    for position, block in enumerate(content):
        if isinstance(block, ToolCall):
            while block.id in seen or _NESTED_ID.search(block.id):
                block = replace(block, id=f"call_{seq}_{position}")
                position += len(content)
            seen.add(block.id)
        blocks.append(block)
    return blocks
