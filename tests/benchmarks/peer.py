"""The OpenAI Agents SDK with its SQLite sessions: fast, and not durable across a crash in a run."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from tests.benchmarks import tools
from tests.benchmarks.rig import INSTRUCTIONS


class Peer:
    def __init__(self, agent, folder):
        self._agent, self._folder, self.sessions = agent, folder, {}

    async def run(self, name, prompt):
        if name not in self.sessions:
            self.sessions[name] = SQLiteSession(name, self._folder / "sessions.db")
        async for event in Runner.run_streamed(self._agent, prompt, session=self.sessions[name]).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta


@asynccontextmanager
async def peer(model_url):
    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{model_url}/v1", api_key="unused") as client:
        model = OpenAIChatCompletionsModel("scripted", client)
        offered = [function_tool(tools.add), function_tool(tools.fill)]
        with tempfile.TemporaryDirectory(prefix="turnstream-benchmark-") as folder:
            system = Peer(Agent(name="peer", instructions=INSTRUCTIONS, model=model, tools=offered), Path(folder))
            try:
                yield system
            finally:
                for session in system.sessions.values():
                    session.close()
