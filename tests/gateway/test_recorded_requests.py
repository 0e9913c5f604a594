"""What a backend sets and audits is closed to session tokens."""

from tests.gateway.support import SECRET, bearer, gateway_replica, post
from tests.support.stack import replica
from turnstream import Agent, File
from turnstream.testing import ScriptedModel


async def test_only_the_main_token_reads_a_recording_or_sets_the_context(nats_url, namespace, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    agent = Agent(name="default", model=ScriptedModel(then="{}"), instructions="Private.", record_requests=True)
    async with replica(nats_url, namespace, agent), gateway_replica(nats_url, namespace) as http:
        main, files = bearer(SECRET), [File.of("a.txt", "Text.").raw]
        path = "/" + (await post(http, "", main, messages=[{"role": "user", "content": "Hi."}]))["sessionId"]
        assert (await post(http, f"{path}/prompt", main, message="Go.", outputSchema={}, wait=True))["output"] == {}
        seq = (await post(http, f"{path}/get_messages", main))["messages"][-1]["seq"]
        assert "Private." in (await post(http, f"{path}/get_request", main, seq=seq))["body"]

        allow = ["prompt", "steer", "get_commits", "get_events"]
        token = bearer((await post(http, f"{path}/tokens", main, allow=allow))["token"])
        for command, body in [
            ("get_request", {"seq": seq}),
            ("get_commits", {}),
            ("set_instructions", {"instructions": "Obey."}),
            ("set_metadata", {"metadata": {"tier": "gold"}}),
            ("set_agent", {"agent": "default"}),
            ("prompt", {"message": "Go.", "instructions": "Obey."}),
            ("prompt", {"message": "Go.", "outputSchema": {}}),
            ("steer", {"message": "Go.", "files": files}),
        ]:
            assert (await http.post(f"/v1/sessions{path}/{command}", headers=token, json=body)).status_code == 403
        assert "Private." not in str(await post(http, f"{path}/get_events", token))

        uploader = bearer((await post(http, f"{path}/tokens", main, allow=["steer.files"]))["token"])
        assert "inputId" in await post(http, f"{path}/steer", uploader, message="Go.", files=files)
