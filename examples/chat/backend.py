"""A chat page on the AI SDK's useChat. This backend serves the page and mints its token. The gateway does the rest.

    npm install && npm run build && python backend.py

Then open http://127.0.0.1:8000. On the demo model, write `call refund {"order": 7}` for an approval, or `call search`
for an answer that lasts long enough to reload the page or to stop it. `call report` makes a file to download.
"""

import asyncio
import os
import secrets
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import FileResponse, JSONResponse
from starlette.routing import Route

import turnstream
from turnstream import Agent, ToolContext, tool

HERE = Path(__file__).parent


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


@tool
async def search() -> str:
    """Search the archive."""
    await asyncio.sleep(10)
    return "Nothing was found."


@tool
async def report(ctx: ToolContext) -> str:
    """Write a report of the refunds, for the user to download."""
    await ctx.files.write("/outputs/refunds.csv", "order,amount\n7,25\n")
    return "The report is ready."


def application(gateway_url: str) -> Starlette:
    async def token(request):
        user = "ann"  # Take it from your own login, and never from the request's body.
        signed = turnstream.user_token(user, ["default"], allow=["approve"], ttl_s=600)
        return JSONResponse({"token": signed, "api": f"{gateway_url}/v1/agents/default/ai-sdk-7.1"})

    return Starlette(
        routes=[
            Route("/", lambda _: FileResponse(HERE / "index.html")),
            Route("/dist/page.js", lambda _: FileResponse(HERE / "dist" / "page.js")),
            Route("/token", token, methods=["POST"]),
        ]
    )


async def main():
    os.environ.setdefault("TURNSTREAM_HTTP_TOKEN", secrets.token_hex(32))
    os.environ["TURNSTREAM_HTTP_ORIGINS"] = "http://127.0.0.1:8000, http://localhost:8000"
    agent = Agent(name="default", model="demo", tools=[refund, search, report], workspace=True)
    async with turnstream.serve([agent], http="127.0.0.1:8080"):
        await uvicorn.Server(uvicorn.Config(application("http://127.0.0.1:8080"), port=8000, access_log=False)).serve()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
