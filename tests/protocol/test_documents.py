import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest

HERE = Path(__file__).parent
SCHEMAS = HERE.parents[1] / "schemas"
STAMP = {"sessionId": "s", "time": 1}
USAGE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0}
FINISHED = {"type": "input_finished", **STAMP, "seq": 1, "inputIds": [], "outcome": "completed", "usage": USAGE}


def load(name):
    return json.loads((SCHEMAS / name).read_bytes())


def without(fields, name):
    return {key: value for key, value in fields.items() if key != name}


def test_the_files_are_what_the_protocol_generates(tmp_path):
    subprocess.run([sys.executable, "-m", "turnstream.schemas", tmp_path], check=True, timeout=60)

    fresh, kept = ({path.name: path.read_text("utf-8") for path in d.glob("*.json")} for d in (tmp_path, SCHEMAS))
    drifted = sorted(name for name in fresh | kept if fresh.get(name) != kept.get(name))
    assert fresh and not drifted, "Run: python -m turnstream.schemas schemas"


@pytest.mark.parametrize("name", ["events", "messages", "commands", "replies"])
def test_each_schema_is_valid_json_schema(name):
    jsonschema.Draft202012Validator.check_schema(load(f"{name}.schema.json"))


@pytest.mark.parametrize(
    "event",
    [
        *(without(FINISHED, name) for name in ("type", "sessionId", "time", "seq")),
        FINISHED | {"text": None},
        FINISHED | {"usage": without(USAGE, "output")},
        {"type": "bash_execution_update", **STAMP, "delta": "no after"},
        {"type": "message_start", **STAMP, "seq": 1, "message": {"timestamp": 1, "summary": "no role"}},
    ],
)
def test_the_schema_refuses_what_is_never_on_the_wire(event):
    validator = jsonschema.Draft202012Validator(load("events.schema.json"))

    assert validator.is_valid(FINISHED | {"fromANewerVersion": 1})
    assert not validator.is_valid(event)


def test_a_delta_has_no_message_on_the_wire():
    fields = load("events.schema.json")["$defs"]["MessageUpdate"]["properties"]

    assert fields.keys() == {"type", "sessionId", "time", "runId", "after", "index", "assistantMessageEvent"}


@pytest.mark.slow
def test_the_openapi_document_passes_its_standard_validator():
    openapi_spec_validator.validate(load("openapi.json"))


@pytest.fixture
def asyncapi_faults():
    if not shutil.which("npm"):
        pytest.skip("The official AsyncAPI parser needs Node.js and npm.")
    [(package, version)] = json.loads((HERE / "package.json").read_text())["devDependencies"].items()
    installed = HERE / "node_modules" / package / "package.json"
    if not installed.exists() or json.loads(installed.read_bytes())["version"] != version:
        subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=HERE, check=True)

    def faults(*documents):
        command = ["node", HERE / "check_asyncapi.js"]
        return json.loads(subprocess.check_output(command, input=json.dumps(documents).encode()))

    return faults


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_asyncapi_document_passes_the_official_parser(asyncapi_faults):
    ours = load("asyncapi.json")
    broken = {"asyncapi": "3.0.0", "info": ours["info"], "operations": {"feed": ours["operations"]["feed"]}}

    in_ours, in_broken = asyncapi_faults(ours, broken)

    assert in_ours == []
    assert in_broken != []
