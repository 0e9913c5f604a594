"""PDF and text files in an input."""

import base64
import json

import msgspec
import pytest

from tests.support.desk import refusal, seen
from tests.support.model_server import APIS, ModelServer
from tests.support.office import docx
from turnstream import Client, File, Hooks, Input
from turnstream.testing import ModelError, ScriptedModel

PDF = File.of("terms.pdf", b"%PDF-1.7 the terms")
NOTES = File.of("notes.txt", b"\xef\xbb\xbfone\r\ntwo")
DATA_URL = f"data:application/pdf;base64,{PDF.data}"
SPELLED = {
    "anthropic-messages": {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF.data},
        "title": "terms.pdf",
    },
    "openai-chat": {"type": "file", "file": {"filename": "terms.pdf", "file_data": DATA_URL}},
    "openai-responses": {"type": "input_file", "filename": "terms.pdf", "file_data": DATA_URL},
}


@pytest.mark.parametrize("api", APIS)
async def test_each_dialect_gets_a_pdf_in_its_own_form_and_text_as_text(desk, api):
    async with ModelServer() as server:
        session = await desk.start(model=server.config(api))
        assert (await session.run("", files=[PDF.raw, NOTES.raw]))["outcome"] == "completed"

    [request] = server.requests
    pdf, notes, *_ = request.get("messages", request.get("input"))[0]["content"]
    assert (pdf, notes["text"]) == (SPELLED[api], '[The file "notes.txt":]\none\ntwo')
    message = (await session.get_messages())["messages"][0]
    assert (message["content"], message["files"]) == ([], [PDF.raw, NOTES.raw])


@pytest.mark.parametrize("settings", [{"pdf": False}, {"images": False}])
async def test_a_model_that_takes_no_pdf_gets_a_note(desk, settings):
    session = await desk.start(model=ScriptedModel(then="Done.", **settings))
    await session.follow_up(message="And this.", files=[PDF.raw])
    await session.run()

    last = desk.model.requests[-1].messages[-1]
    assert last.files is None and '"terms.pdf" is left out' in last.text


async def test_a_pdf_that_the_server_refuses_is_withheld_alone_and_the_run_goes_on(desk):
    def answer(request):
        names = [file.name for message in request.messages for file in getattr(message, "files", None) or ()]
        return ModelError("rejected", "The PDF is not valid.") if "broken.pdf" in names else json.dumps(names)

    session = await desk.start(model=ScriptedModel(then=answer))
    await session.run(files=[PDF.raw])

    assert (await session.run(files=[File.of("broken.pdf", b"%PDF-").raw]))["text"] == '["terms.pdf"]'
    assert (await session.logged("context_withheld"))["what"] == "files"


async def test_a_large_file_goes_by_reference_and_older_pdfs_make_way_for_it(desk):
    started = await desk.start(model=ScriptedModel(then="Done.", context_window=10**6))
    session = await Client(desk.nc, desk.namespace).open_session(started.id)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("turnstream.engine.prompt.request.MAX_IMAGE_CHARS", 2_000_000)
        for name in ("old.pdf", "new.pdf"):
            await session.run(Input("Read.", files=[File.of(name, b"%PDF-" + bytes(900_000))]))

    old, _, new = desk.model.requests[-1].messages
    assert "left out" in old.text and not old.files and new.files[0].name == "new.pdf"


async def test_text_that_cannot_fit_the_window_is_cut_visibly(desk):
    session = await desk.start(model=ScriptedModel(then="Done.", context_window=8_000))

    assert (await session.run(files=[File.of("long.txt", "word " * 50_000).raw]))["outcome"] == "completed"
    [text] = seen(desk.model.requests[0])
    assert len(text) < 4 * 8_000 and "characters left out" in text


async def test_a_small_file_is_not_cut_for_a_large_one_beside_it(desk):
    session = await desk.start(model=ScriptedModel(then="Done.", context_window=8_000))
    await session.run(files=[File.of("long.txt", "word " * 50_000).raw, File.of("key.txt", "key " * 500).raw])

    assert "key " * 500 in seen(desk.model.requests[0])[0]


async def test_a_summary_is_written_from_all_of_a_file_that_fits_the_window(desk):
    session = await desk.start(model=ScriptedModel(then="Done.", context_window=200_000))
    lease = "word " * 15_000 + "Ninety days." + " word" * 15_000
    await session.run(files=[File.of("lease.txt", lease).raw])
    for _ in range(2):
        await session.run("more " * 20_000)
    await session.compact(wait=True)

    summaries = [asked for request in desk.model.requests if "<transcript>" in (asked := seen(request)[0])]
    assert "Ninety days." in summaries[0]


async def test_a_hook_can_replace_the_files(desk):
    def redact(ctx, message):
        return msgspec.structs.replace(message, files=[File.of("notes.txt", "[redacted]")])

    session = await desk.start(hooks=Hooks(user_prompt_submit=redact))
    await session.run(files=[NOTES.raw])

    assert "[redacted]" in seen(desk.model.requests[0])[0] and "two" not in seen(desk.model.requests[0])[0]


async def test_a_converted_file_keeps_its_bytes_and_the_model_reads_its_text(desk):
    started = await desk.start()
    session = await Client(desk.nc, desk.namespace).open_session(started.id)
    sent = [File.of("lease.docx", docx("Ninety days.")), File.of("menu.csv", "café\r\n".encode("cp1252"))]
    await session.run(Input("Read.", files=sent))

    lease, menu = (await session.messages())[0].files
    assert [lease.data, menu.data] == [file.data for file in sent]
    assert (lease.text, menu.text, lease.mime_type[-8:]) == ("Ninety days.\n", "café\n", "document")
    assert all(text in seen(desk.model.requests[0])[0] for text in ("Ninety days.", "café", "was guessed"))


async def test_a_document_that_holds_a_known_secret_is_kept_only_as_its_text(desk):
    session = await desk.start(model=ScriptedModel(then="Done.", api_key="sk-0123456789abcdef"))
    await session.run(files=[File.of("keys.docx", docx("Use sk-0123456789abcdef")).raw])

    [file] = (await session.get_messages())["messages"][0]["files"]
    assert base64.b64decode(file["data"]).decode() == file["extracted"]["text"] == "Use [secret]\n"


async def test_a_hook_that_replaces_a_files_bytes_replaces_its_text(desk):
    def redact(ctx, message):
        clean = msgspec.structs.replace(message.files[0], data=base64.b64encode(docx("Redacted.")).decode())
        return msgspec.structs.replace(message, files=[clean])

    session = await desk.start(hooks=Hooks(user_prompt_submit=redact))
    await session.run(files=[File.of("lease.docx", docx("Secret.")).raw])

    assert "Redacted." in seen(desk.model.requests[0])[0] and "Secret." not in seen(desk.model.requests[0])[0]


async def test_a_file_that_cannot_be_sent_is_refused_with_the_cause(desk):
    session = await desk.start()

    for files, cause in [
        ([NOTES.raw | {"mimeType": "application/pdf"}], "is not a PDF"),
        ([NOTES.raw | {"data": "not base64"}], "base64"),
        ([File.of("a.bin", bytes(range(256))).raw], "'a.bin' cannot be read"),
        ([NOTES.raw | {"name": " "}], "`name` is empty"),
        ([NOTES.raw] * 21, "too_large"),
    ]:
        assert cause in await refusal(session.steer(message="Read.", files=files))
