import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import turnstream

PUBLIC = """
Agent Budget Compaction Retry
Capability CommandContext command
SyncToolContext tool
AskApproval Block HookContext Hooks SessionContext
McpServer RemoteTool
CancellationToken Client Feed Input InputQueue NatsOptions
RunCancelled RunControls RunFailed RunResult Session SessionView connect
SyncClient SyncFeed SyncInputQueue SyncSession connect_sync
events messages replies
CommandError ConfigError TurnstreamError
SessionPoint
Citation File ImageContent TextContent ToolResult
ToolContext ToolReply Defer ClientTool
Draft HttpProvider ModelError ModelRequest Price PriceTier Provider ProviderModel
Model Storage Tenants Workers serve split user_token
RehearsalReport rehearse
FileInfo Files SyncFiles
"""


def test_the_public_names_are_exactly_these():
    assert sorted(turnstream.__all__) == sorted(PUBLIC.split()) == dir(turnstream)


@pytest.mark.parametrize(
    ("value", "members"),
    [
        (turnstream.Draft(), "add call content parts say stop_reason think usage"),
        (turnstream.ModelError("final", "No."), "kind message retry_after_ms status unavailable"),
        (turnstream.Price(input=1, output=1), ""),
        (turnstream.Model(api="openai-chat", id="m"), "effort key missing_key"),
    ],
)
def test_what_providers_use_has_no_other_public_members(value, members):
    """The fields of a table of settings are left out, since the configuration's own tests have those."""
    names = {*vars(value), *vars(type(value))} - {"model_config", *getattr(type(value), "model_fields", ())}

    assert sorted(name for name in names if not name.startswith("_")) == members.split()


def test_every_event_is_named_in_the_union_of_its_file():
    events = turnstream.events
    defined = {*events.LoggedEvent.__subclasses__(), *events.LiveEvent.__subclasses__()}
    own = {kind for kind in defined if kind.__module__.startswith("turnstream.protocol")}

    assert own - {events.UnknownEvent, events.UnknownLiveEvent} == set(events.EVENT_TYPES.values())


def test_every_known_event_is_a_public_name():
    assert all(getattr(turnstream.events, kind.__name__) is kind for kind in turnstream.events.EVENT_TYPES.values())


@pytest.mark.parametrize("name", ["events", "messages", "replies"])
def test_the_modules_of_types_can_be_imported_from(name):
    assert importlib.import_module(f"turnstream.{name}") is getattr(turnstream, name)


@pytest.mark.parametrize("name", ["messages", "replies"])
def test_every_message_and_reply_is_a_public_name(name):
    home = importlib.import_module(f"turnstream.protocol.{name}")
    own = {key for key, kind in vars(home).items() if isinstance(kind, type) and kind.__module__ == home.__name__}

    assert {key for key in own if not key.startswith("_")} <= set(vars(getattr(turnstream, name)))


@pytest.mark.parametrize(
    ("name", "others"), [("events", ["EVENT_TYPES", "typed_event"]), ("messages", []), ("replies", [])]
)
def test_the_modules_of_types_offer_no_helper_of_the_protocol(name, others):
    public = [key for key in vars(getattr(turnstream, name)) if not key.startswith("_")]

    assert sorted(key for key in public if key.isupper() or key[0].islower()) == others


def test_a_type_checker_sees_the_same_objects_as_a_program():
    seen = {}
    exec(Path(turnstream.__file__).with_suffix(".pyi").read_text(), {}, seen)

    assert seen == {name: getattr(turnstream, name) for name in turnstream.__all__}


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Agnet"):
        _ = turnstream.Agnet


@pytest.mark.parametrize(
    ("program", "libraries"),
    [("import turnstream", []), ("from turnstream import connect, events", ["msgspec", "nats"])],
)
def test_a_program_loads_only_the_libraries_that_it_needs(program, libraries):
    report = "import sys; print(*sorted({'httpx', 'msgspec', 'nats', 'pydantic', 'starlette'} & set(sys.modules)))"

    assert subprocess.check_output([sys.executable, "-c", f"{program}; {report}"], text=True).split() == libraries
