"""An exchange as an A2A task, and as the updates of one. It has no I/O."""

from base64 import b64decode, urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator

from a2a.helpers import new_data_part
from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import TaskNotFoundError

from turnstream.gateway.adapters.exchange import Call, Exchange, OutputFile
from turnstream.gateway.adapters.from_user import Attachment, UserInput, present
from turnstream.protocol.wire import encode

Update = a2a.TaskStatusUpdateEvent | a2a.TaskArtifactUpdateEvent

_ENDED = {"completed": a2a.TASK_STATE_COMPLETED, "failed": a2a.TASK_STATE_FAILED}
# Protobuf reads 100 nested messages. An object takes three, and the task around it takes some more.
_MAX_DATA_DEPTH = 28


def split_id(task_id: str) -> tuple[str, str]:
    """The context and the input. The context is looked up among the caller's, so the id is no use to others."""
    input_id, _, context = task_id.partition(".")
    try:
        context_id = urlsafe_b64decode(context + "==").decode()
    except ValueError:
        context_id = ""
    if not context_id:
        raise TaskNotFoundError
    return context_id, input_id


class TaskView:
    """The artifact `answer` is the text that the model wrote last, so a finished task holds the final answer alone."""

    def __init__(self, context_id: str, exchange: Exchange) -> None:
        self._context_id, self._exchange = context_id, exchange
        self.id = f"{exchange.id}.{urlsafe_b64encode(context_id.encode()).decode().rstrip('=')}"
        self._sent_text, self._sent_state = "", a2a.TASK_STATE_UNSPECIFIED
        self._sent_files: dict[str, OutputFile] = {}

    def task(self) -> a2a.Task:
        """The task as it stands. `updates` go on from it."""
        exchange, status = self._exchange, self._status()
        self._sent_text, self._sent_state = self._text(), status.state
        self._sent_files = {}
        user_input = [exchange.user_input] * exchange.spoken + [step.steer for step in exchange.steps if step.steer]
        return a2a.Task(
            id=self.id,
            context_id=self._context_id,
            status=status,
            artifacts=[
                *([self._answer(self._sent_text)] if self._sent_text else []),
                *self._output(),
                *self._new_files(),
            ],
            history=[self._message(one.id, a2a.ROLE_USER, _parts(one)) for one in user_input],
        )

    def updates(self) -> Iterator[Update]:
        text, sent, status = self._text(), self._sent_text, self._status()
        changed = status.state != self._sent_state
        ended = changed and self._exchange.ending is not None
        self._sent_text, self._sent_state = text, status.state
        if changed and status.state == a2a.TASK_STATE_WORKING:
            yield self._status_update(status)
        yield from (self._artifact_update(file, append=False, last=True) for file in self._new_files())
        if text != sent or (text and ended):
            append = bool(sent) and text.startswith(sent)
            yield self._artifact_update(self._answer(text[len(sent) :] if append else text), append, last=ended)
        if changed and status.state != a2a.TASK_STATE_WORKING:
            yield from (self._artifact_update(output, append=False, last=True) for output in self._output())
            yield self._status_update(status)

    def _text(self) -> str:
        exchange = self._exchange
        if exchange.ending and exchange.outcome == "completed":
            return str(exchange.ending.get("text", ""))
        return next((text for step in reversed(exchange.shown_steps) if (text := step.answer_text or step.text)), "")

    def _answer(self, text: str) -> a2a.Artifact:
        exchange = self._exchange
        metadata = exchange.steps[-1].metadata if exchange.ending and exchange.steps else {}
        metadata = metadata | present(rating=exchange.rating)
        return a2a.Artifact(artifact_id="answer", name="answer", parts=[a2a.Part(text=text)], metadata=metadata or None)

    def _output(self) -> list[a2a.Artifact]:
        ending = self._exchange.ending or {}
        if "output" not in ending:
            return []
        return [a2a.Artifact(artifact_id="output", name="output", parts=[_data_part(ending["output"])])]

    def _new_files(self) -> list[a2a.Artifact]:
        """An artifact's id is its file's path, so a new version replaces the old."""
        outputs, sent = self._exchange.outputs, self._sent_files
        self._sent_files = dict(outputs)
        return [
            a2a.Artifact(artifact_id=path, name=output.file.name, parts=[_file_part(output.file)])
            for path, output in outputs.items()
            if sent.get(path) is not output
        ]

    def _status(self) -> a2a.TaskStatus:
        exchange, parts = self._exchange, []
        if exchange.ending:
            state = _ENDED.get(exchange.ending["outcome"], a2a.TASK_STATE_CANCELED)
            if exchange.outcome == "failed":
                state = a2a.TASK_STATE_REJECTED if exchange.ending.get("errorCode") == "blocked" else state
                parts = [a2a.Part(text=exchange.error)]
        elif exchange.is_paused():
            state, parts = a2a.TASK_STATE_INPUT_REQUIRED, [part for call in exchange.asking for part in _request(call)]
        else:
            state = a2a.TASK_STATE_SUBMITTED if exchange.queued else a2a.TASK_STATE_WORKING
        message = self._message(f"{exchange.id}-{exchange.updated_at}", a2a.ROLE_AGENT, parts) if parts else None
        status = a2a.TaskStatus(state=state, message=message)
        status.timestamp.FromMilliseconds(exchange.updated_at)
        return status

    def _message(self, message_id: str, role: a2a.Role, parts: list[a2a.Part]) -> a2a.Message:
        return a2a.Message(message_id=message_id, context_id=self._context_id, task_id=self.id, role=role, parts=parts)

    def _status_update(self, status: a2a.TaskStatus) -> Update:
        return a2a.TaskStatusUpdateEvent(task_id=self.id, context_id=self._context_id, status=status)

    def _artifact_update(self, artifact: a2a.Artifact, append: bool, last: bool) -> Update:
        return a2a.TaskArtifactUpdateEvent(
            task_id=self.id, context_id=self._context_id, artifact=artifact, append=append, last_chunk=last
        )


def _parts(user_input: UserInput) -> list[a2a.Part]:
    files = list(map(_file_part, user_input.attachments))
    return [a2a.Part(text=user_input.text), *files] if user_input.text else files


def _file_part(file: Attachment) -> a2a.Part:
    if file.link:
        return a2a.Part(url=file.link, media_type=file.mime_type, filename=file.name)
    return a2a.Part(raw=b64decode(file.data), media_type=file.mime_type, filename=file.name)


def _request(call: Call) -> list[a2a.Part]:
    """Once for a model or a person to read, and once for a program."""
    assert call.wait
    if call.asks == "approval":
        data = {"approvalId": call.wait.id, "toolName": call.name, "args": call.args}
        text = f'{call.request} Answer with the data part {{"approved": true}} or {{"approved": false}}.'
    else:
        data, text = present(question=call.request, options=call.args.get("options")), call.request
    return [a2a.Part(text=text), _data_part(data)]


def _data_part(data: object) -> a2a.Part:
    return new_data_part(_for_protobuf(data, 0))


def _for_protobuf(value: object, depth: int) -> object:
    """What protobuf would round or refuse goes as JSON text: its numbers are floats, and its nesting is limited."""
    if isinstance(value, dict) and depth < _MAX_DATA_DEPTH:
        return {key: _for_protobuf(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < _MAX_DATA_DEPTH:
        return [_for_protobuf(item, depth + 1) for item in value]
    if isinstance(value, dict | list) or (isinstance(value, int) and abs(value) > 2**53):
        return encode(value).decode()
    return value
