"""The client of a2a-sdk."""

import asyncio
from base64 import b64decode

import pytest
from a2a import types as a2a
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from tests.gateway.front_ends.clients import Task, a2a_message
from tests.gateway.front_ends.site import BASE, PNG, heard, token
from tests.support.waiting import until
from turnstream.testing import Call, Hold, ModelError

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
V1 = {"A2A-Version": "1.0"}


async def send(peer, *contents, **fields):
    return await Task().read(peer.send_message(a2a_message(*contents, **fields)))


def asked(task):
    return [MessageToDict(part.data) for part in task.status.message.parts if part.HasField("data")]


@both
async def test_a_task_takes_text_data_and_images_and_holds_the_final_answer(clients, model, binding):
    peer, hold, task = await clients.peer(binding), Hold(), Task()
    model.add(["Looking.", Call("lookup", order=7)], ["Half ", hold, ModelError("transient", "Broke.")], "Whole.")
    request = a2a_message("Look:", {"order": 7}, a2a.Part(raw=b64decode(PNG), media_type="image/png"))

    reading = asyncio.create_task(task.read(peer.send_message(request)))
    await until(lambda: task.text == "Half ")
    hold.release()
    await reading
    again = await Task().read(peer.send_message(request))

    assert (task.state, task.text) == (again.state, again.text) == ("COMPLETED", "Whole.")
    assert (again.id, heard(model)[0], model.requests[0].messages[0].content[1].data) == (
        task.id,
        'Look:\n{"order":7}',
        PNG,
    )


@both
async def test_approvals_are_answered_by_name_or_all_at_once_and_a_repeat_answers_no_other(
    clients, model, refunds, binding
):
    peer = await clients.peer(binding, streaming=False)
    model.add([Call("refund", amount=n) for n in (1, 2, 3)], Call("refund", amount=4), "Done.")
    task = await send(peer, "Refund.")
    first, *others = asked(task)
    with pytest.raises(errors.InvalidParamsError, match="approved"):
        await send(peer, "yes", task_id=task.id)
    with pytest.raises(errors.UnsupportedOperationError, match="waits for an approval"):
        await send(peer, "Something else.", context_id=task.context_id)

    named = {"approvalId": first["approvalId"], "approved": True, "editedArgs": {"amount": 17}}
    assert asked(await send(peer, named, task_id=task.id)) == others
    request = a2a_message({"approved": True}, task_id=task.id)
    for _ in range(2):
        task = await Task().read(peer.send_message(request))
        assert (task.state, [one["args"] for one in asked(task)]) == ("INPUT_REQUIRED", [{"amount": 4}])

    assert (await send(peer, {"approved": False}, task_id=task.id)).text == "Done."
    assert sorted(refunds) == [2, 3, 17]


async def test_the_question_of_a_sub_agent_is_answered_on_the_same_task(clients, model, helper_model):
    peer = await clients.peer()
    model.add(Call("helper", task="Order it."), "Ordered.")
    helper_model.add(Call("ask_user", question="Size?", options=["S", "L"]), "Large it is.")

    task = await send(peer, "A shirt.")
    done = await send(peer, "L", task_id=task.id)

    assert (task.state, asked(task)) == ("INPUT_REQUIRED", [{"question": "Size?", "options": ["S", "L"]}])
    assert (done.id, done.state, done.text, heard(helper_model)[-1]) == (task.id, "COMPLETED", "Ordered.", "L")


async def test_tasks_are_listed_and_cancelled_by_their_own_user_alone(clients, model):
    peer, stranger = await clients.peer(), await clients.peer(headers=token("bob"))
    model.add("A", "B", Call("refund", amount=1))
    tasks = [await send(peer, "Go.", context_id=context) for context in ("one", "two/é", "one")]

    page = await peer.list_tasks(a2a.ListTasksRequest(page_size=2))
    rest = await peer.list_tasks(a2a.ListTasksRequest(page_size=2, page_token=page.next_page_token))
    assert [task.id for task in (*page.tasks, *rest.tasks)] == [task.id for task in reversed(tasks)]
    assert (page.total_size, rest.next_page_token) == (3, "")
    assert not (await stranger.list_tasks(a2a.ListTasksRequest())).tasks
    for task_id in (tasks[-1].id, "x", "x.é"):
        with pytest.raises(errors.TaskNotFoundError):
            await stranger.cancel_task(a2a.CancelTaskRequest(id=task_id))
    await peer.cancel_task(a2a.CancelTaskRequest(id=tasks[-1].id))
    cancelled = await peer.list_tasks(a2a.ListTasksRequest(context_id="one", status="TASK_STATE_CANCELED"))
    assert [task.id for task in cancelled.tasks] == [tasks[-1].id]


async def test_a_working_task_is_steered_and_one_that_waits_behind_it_is_cancelled_alone(clients, model):
    peer, hold = await clients.peer(streaming=False), Hold()
    model.add(["Half ", hold], "Brief.")

    async def begin(text, **fields):
        request = a2a_message(text, **fields)
        request.configuration.return_immediately = True
        return await Task().read(peer.send_message(request))

    first = await begin("Go.")
    await hold.reached()
    second = await begin("And then?", context_id=first.context_id)
    await begin("Be brief.", task_id=first.id)
    cancelled = await peer.cancel_task(a2a.CancelTaskRequest(id=second.id))
    stream, task = (await clients.peer()).subscribe(a2a.SubscribeToTaskRequest(id=first.id)), Task()
    reading = asyncio.create_task(task.read(stream))
    await until(lambda: task.text)
    hold.release()
    await reading

    assert (second.state, cancelled.status.state) == ("SUBMITTED", a2a.TaskState.TASK_STATE_CANCELED)
    assert (task.state, task.text, heard(model)) == ("COMPLETED", "Brief.", ["Go.", "Half ", "Be brief."])


async def test_each_binding_has_its_own_form_of_error(http, model):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Hi."}]}

    async def errors_of(message, headers=V1, base=BASE):
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
        rpc = await http.post(f"{base}/a2a", json=call, headers=headers)
        rest = await http.post(f"{base}/a2a/message:send", json={"message": message}, headers=headers)
        return rpc.status_code, rpc.json()["error"]["code"], rest.status_code, rest.json()["error"]["status"]

    assert await errors_of(message | {"role": "ROLE_AGENT"}) == (200, -32602, 400, "INVALID_ARGUMENT")
    assert await errors_of(message | {"parts": [{"url": "https://example.com/a.png"}]}) == (
        200,
        -32602,
        400,
        "INVALID_ARGUMENT",
    )
    assert await errors_of(message | {"parts": [{"raw": "AA==", "mediaType": "audio/wav"}]}) == (
        200,
        -32005,
        400,
        "INVALID_ARGUMENT",
    )
    assert await errors_of(message, {}) == (200, -32009, 400, "FAILED_PRECONDITION")
    assert await errors_of(message, V1 | {"Authorization": ""}) == (401, -32600, 401, "UNAUTHENTICATED")
    assert await errors_of(message, V1 | token(agents=["no"]), "/v1/agents/no") == (404, -32600, 404, "NOT_FOUND")
    assert (await http.post(f"{BASE}/a2a", content=b"{", headers=V1)).json()["error"]["code"] == -32700
    assert (await http.get(f"{BASE}/a2a/nothing", headers=V1)).json()["error"]["status"] == "NOT_FOUND"
    assert model.requests == []
