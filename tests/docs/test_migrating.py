"""docs/migrating.md, against the real libraries. Each talks to a model server on loopback."""

import importlib.util
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.pages import snippets

pytestmark = pytest.mark.slow

PROGRAMS = snippets("docs/migrating.md", "python")
NEEDS = [["pydantic_ai", "openai"], ["agents.run"], ["langchain", "langgraph", "langchain_openai"]]
SHOW_THE_SESSION = """
async def show():
    async with turnstream.serve([agent]) as client:
        for message in await (await client.create_session(key="chat-17")).messages():
            print(message.role, message.text or message.tool_calls[0].arguments)

asyncio.run(show())
"""


class WholeAnswers(BaseHTTPRequestHandler):
    """These libraries do not stream by default. The answer is a call, or text once the request has its result."""

    def do_POST(self):
        has_result = b'"shipped"' in self.rfile.read(int(self.headers["content-length"]))
        function = {"name": "order_status", "arguments": '{"order":7}'}
        if self.path.endswith("/responses"):
            content = [{"type": "output_text", "text": "It has shipped.", "annotations": []}]
            said = {"type": "message", "role": "assistant", "content": content}
            item = said if has_result else {"type": "function_call", "call_id": "c1"} | function
            answer = {
                "object": "response",
                "created_at": 1,
                "output": [item | {"id": f"i{has_result}", "status": "completed"}],
            }
        else:
            calls = {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
            message = {"role": "assistant"} | ({"content": "It has shipped."} if has_result else calls)
            choice = {"index": 0, "message": message, "finish_reason": "stop" if has_result else "tool_calls"}
            answer = {"object": "chat.completion", "created": 1, "choices": [choice]}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer | {"id": f"r{has_result}", "model": "gpt-5"}).encode())


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), WholeAnswers) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


@pytest.mark.parametrize(
    ("needs", "before", "after"),
    list(zip(NEEDS, PROGRAMS[::2], PROGRAMS[1::2], strict=True)),
    ids=["pydantic-ai", "openai-agents", "langgraph"],
)
def test_the_agent_moves_with_its_tool_and_its_history(needs, before, after, url, tmp_path):
    if missing := [module for module in needs if not is_installed(module)]:
        pytest.skip(f"{missing[0]} is not installed. Install turnstream[dev,peer].")
    (program := tmp_path / "program.py").write_text(before + after + SHOW_THE_SESSION)
    env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    env |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}
    done = subprocess.run([sys.executable, program], env=os.environ | env, capture_output=True, text=True, timeout=110)

    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[:6] == [
        "[demo: not a language model] The order_status tool returned: packed",
        "user Where is order 7?",
        "assistant {'order': 7}",
        "toolResult shipped",
        "assistant It has shipped.",
        'user call order_status {"order": 8}',
    ]
