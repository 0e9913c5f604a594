"""The operations of A2A, on the log. The SDK's routes parse each request and call these."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors
from a2a.utils import task as paging

from turnstream.gateway.adapters.a2a import requests
from turnstream.gateway.adapters.a2a.tasks import TaskView, Update, split_id
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.chat import Chat
from turnstream.gateway.adapters.chat_log import MAX_CHAT_ID_CHARS
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import Output, UserInput, digest_of, present
from turnstream.protocol.errors import CommandError

MAX_LISTED_CONTEXTS = 50
_DEFAULT_PAGE_SIZE = 50
_MAX_LIST_REQUESTS = 5

_ERRORS: dict[str, type[errors.A2AError]] = {
    "invalid_request": errors.InvalidParamsError,
    "too_large": errors.InvalidParamsError,
    "not_found": errors.TaskNotFoundError,
    "unknown_command": errors.MethodNotFoundError,
    "busy": errors.UnsupportedOperationError,
    "closed": errors.UnsupportedOperationError,
    "conflict": errors.UnsupportedOperationError,
    "forbidden": errors.InvalidRequestError,
    "unknown_agent": errors.InvalidRequestError,
}


@dataclass
class Visit:
    """One request. `cleanup` is closed at its end, since the SDK does not close a stream that it stops reading."""

    caller: Caller
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    refusal: CommandError | None = None


class _Listed(NamedTuple):
    task: a2a.Task
    place: paging.ListTasksCursor


def a2a_error(error: CommandError) -> errors.A2AError:
    return _ERRORS.get(error.code, errors.InternalError)(error.message, {"code": error.code})


@contextmanager
def _visit(context: ServerCallContext) -> Iterator[Visit]:
    visit: Visit = context.state["visit"]
    try:
        yield visit
    except CommandError as error:
        visit.refusal = error
        raise a2a_error(error) from None


class Handler(RequestHandler):
    @validate_request_params
    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        with _visit(context) as visit:
            chat, exchange = await _take(visit.caller, params)
            if not params.configuration.return_immediately:
                async with aclosing(chat.follow(exchange)) as changes:
                    async for _ in changes:
                        pass
            return paging.apply_history_length(TaskView(chat.id, exchange).task(), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[a2a.Task | Update, None]:
        with _visit(context) as visit:
            chat, exchange = await _take(visit.caller, params)
            view = TaskView(chat.id, exchange)
            yield paging.apply_history_length(view.task(), params.configuration)
            async for update in _updates(visit, chat, exchange, view):
                yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[a2a.Task | Update, None]:
        with _visit(context) as visit:
            chat, exchange = await _find(visit.caller, params.id)
            if exchange.ending:
                raise errors.UnsupportedOperationError("The task has ended. Read it with GetTask.")
            view = TaskView(chat.id, exchange)
            yield view.task()
            async for update in _updates(visit, chat, exchange, view):
                yield update

    @validate_request_params
    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        paging.validate_history_length(params)
        with _visit(context) as visit:
            chat, exchange = await _find(visit.caller, params.id)
        return paging.apply_history_length(TaskView(chat.id, exchange).task(), params)

    @validate_request_params
    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _visit(context) as visit:
            chat, exchange = await _find(visit.caller, params.id)
            if exchange.queued:
                await chat.withdraw(exchange)
            if not exchange.ending:
                await chat.stop_run()
        if exchange.outcome in ("completed", "failed"):
            raise errors.TaskNotCancelableError("The task has ended.")
        return TaskView(chat.id, exchange).task()

    @validate_request_params
    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: ServerCallContext) -> a2a.ListTasksResponse:
        paging.validate_history_length(params)
        size = params.page_size if params.HasField("page_size") else _DEFAULT_PAGE_SIZE
        paging.validate_page_size(size)
        after = paging.decode_list_tasks_cursor(params.page_token) if params.page_token else None
        if params.page_token and not after:
            raise errors.InvalidParamsError("The pageToken is not one that ListTasks gave.")
        total, newest = 0, list[_Listed]()
        with _visit(context) as visit:
            for context_id in [params.context_id] if params.context_id else await _contexts(visit.caller):
                chat = await Chat.open(visit.caller, context_id)
                found, seen = await _tasks_after(chat, params, after, size + 1)
                total, newest = total + seen, newest + found
                newest = sorted(newest, key=lambda one: one.place.sort_key(), reverse=True)[: size + 1]
        token = paging.encode_list_tasks_cursor(newest[size - 1].place) if len(newest) > size else ""
        tasks = [one.task for one in newest[:size]]
        return a2a.ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=total)

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. The plain one says all.")


async def _take(caller: Caller, params: a2a.SendMessageRequest) -> tuple[Chat, Exchange]:
    """Send the commands for a message, and return its task."""
    paging.validate_history_length(params.configuration)
    if params.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError
    message, user_input = params.message, requests.user_input_in(params.message)
    await requests.check_media(user_input, caller)
    if not message.task_id:
        # A context that is derived from the message makes a second copy of it find the first one's task.
        chat = await Chat.open(caller, message.context_id or digest_of(user_input.id))
        if not message.context_id:
            user_input = await caller.with_stored_digest(user_input)
            # No redaction can take a digest out of a context's id, so the content counts only if an id is used twice.
            if await chat.has_another(user_input):
                chat = await Chat.open(caller, digest_of(user_input.id, user_input.digest))
        return chat, await chat.say(user_input, keep_approvals=True)
    chat, exchange = await _find(caller, message.task_id)
    if message.context_id not in ("", chat.id):
        raise errors.InvalidParamsError("The task is not of this contextId. Give its own, or none.")
    if exchange.ending:
        raise errors.UnsupportedOperationError("The task has ended. Send the message with its contextId and no taskId.")
    await _continue(chat, exchange, message, user_input)
    return chat, exchange


async def _continue(chat: Chat, exchange: Exchange, message: a2a.Message, user_input: UserInput) -> None:
    """A message to an open task answers its approvals or its question, or else joins the work."""
    question = next((call.wait for call in exchange.asking if call.asks == "question"), None)
    if verdicts := requests.verdicts_in(message):
        chat.check_may_approve()
        decisions = requests.decisions(verdicts, exchange.asking)
        if decisions and await chat.bind(user_input.id, [decision.approval_id for decision in decisions]):
            await chat.reply(decisions)
    elif question and not user_input.attachments:
        if await chat.bind(user_input.id, [question.id]):
            await chat.reply([Output(question.id, user_input.text)])
    elif exchange.queued:
        raise errors.UnsupportedOperationError("The task waits behind another. Send the message once it is working.")
    elif not await chat.bind(user_input.id, []):
        return
    elif exchange.asking and not question:
        raise errors.InvalidParamsError(
            'The task waits for an approval. Send the data part {"approved": true} or false.'
        )
    else:
        await chat.steer(user_input)


async def _find(caller: Caller, task_id: str) -> tuple[Chat, Exchange]:
    context_id, input_id = split_id(task_id)
    if len(context_id) <= MAX_CHAT_ID_CHARS:
        chat = await Chat.open(caller, context_id)
        if exchange := await chat.find_input(input_id):
            return chat, exchange
    raise errors.TaskNotFoundError


async def _updates(visit: Visit, chat: Chat, exchange: Exchange, view: TaskView) -> AsyncIterator[Update]:
    async for _ in await visit.cleanup.enter_async_context(aclosing(chat.follow(exchange))):
        for update in view.updates():
            yield update


async def _contexts(caller: Caller) -> list[str]:
    """The caller's contexts that changed last."""
    prefix, found = caller.key_prefix, list[str]()
    query = present(search=prefix, tenant=caller.user.tenant, order="updated", limit=MAX_LISTED_CONTEXTS)
    for _ in range(_MAX_LIST_REQUESTS):
        page = await caller.client.request("list", query)
        own = [one for one in page["sessions"] if one.get("tenant") == caller.user.tenant]
        found += [one["key"].removeprefix(prefix) for one in own if one.get("key", "").startswith(prefix)]
        if len(found) >= MAX_LISTED_CONTEXTS or "cursor" not in page:
            break
        query["cursor"] = page["cursor"]
    return list(dict.fromkeys(found))[:MAX_LISTED_CONTEXTS]


async def _tasks_after(
    chat: Chat, params: a2a.ListTasksRequest, after: paging.ListTasksCursor | None, wanted: int
) -> tuple[list[_Listed], int]:
    """Read the chat back until it has given this many matching tasks. Also returns how many matches were seen."""
    found, seen, before = list[_Listed](), 0, None
    while True:
        exchanges, before = await chat.page(before)
        matching = [one for exchange in exchanges if _matches((one := _listed(chat, exchange, params)).task, params)]
        seen += len(matching)
        found += [one for one in matching if not after or one.place.sort_key() < after.sort_key()]
        if len(found) >= wanted or not before:
            return found, seen


def _listed(chat: Chat, exchange: Exchange, params: a2a.ListTasksRequest) -> _Listed:
    task = TaskView(chat.id, exchange).task()
    if not params.include_artifacts:
        task.ClearField("artifacts")
    # Tasks of the same millisecond, as in a history that was imported, keep the order of the log.
    at_ns = task.status.timestamp.ToNanoseconds() + (exchange.boundary or 0) % 1_000_000
    place = paging.ListTasksCursor(timestamp_ns=at_ns, task_id=task.id)
    return _Listed(paging.apply_history_length(task, params), place)


def _matches(task: a2a.Task, params: a2a.ListTasksRequest) -> bool:
    recent = task.status.timestamp.ToNanoseconds() >= params.status_timestamp_after.ToNanoseconds()
    return recent and params.status in (a2a.TASK_STATE_UNSPECIFIED, task.status.state)
