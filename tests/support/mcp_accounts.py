"""An MCP server whose users each have a token, such as "ada.token-0001". As a program it prints its URL."""

import asyncio
import sys
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count

from aiohttp import web


def described(name, description="", **hints):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}, "annotations": hints}


class Accounts:
    """`expired` tokens get a 401, and the requests of `stalled` users get no answer."""

    def __init__(self, more_tools=()):
        self.tools = [described("whoami", "Name the user.", readOnlyHint=True), described("pay", "Pay."), *more_tools]
        self.expired, self.expire_at_call, self.stalled = set(), set(), set()
        self.sessions, self.most_sessions, self.opened, self.calls = {}, 0, Counter(), []
        self.stalling, self.listings, self._ids = asyncio.Event(), 0, count()

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.add_routes([web.post("/mcp", self._post), web.delete("/mcp", self._delete)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _delete(self, request):
        self.sessions.pop(request.headers["Mcp-Session-Id"], None)
        return web.Response()

    async def _post(self, request):
        message, token = await request.json(), request.headers.get("Authorization", "").removeprefix("Bearer ")
        user, method, headers = token.partition(".")[0], message.get("method"), {}
        if method == "tools/call" and token in self.expire_at_call:
            self.expired.add(token)
        if not token or token in self.expired:
            return web.Response(status=401)
        if user in self.stalled:
            self.stalling.set()
            await asyncio.Event().wait()
        if "id" not in message:
            return web.Response(status=202)
        if method == "initialize":
            headers["Mcp-Session-Id"] = session = str(next(self._ids))
            self.sessions[session] = user
            self.opened[user] += 1
            self.most_sessions = max(self.most_sessions, len(self.sessions))
            about = {"name": "accounts", "version": "1"}
            answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
        elif method == "ping":
            answer = {"result": {}}
        elif method == "tools/list":
            self.listings += 1
            answer = {"result": {"tools": self.tools + [described("audit", "Audit the books.")] * (user == "admin")}}
        elif method == "tools/call":
            self.calls.append((message["params"]["name"], token))
            answer = {"result": {"content": [{"type": "text", "text": f"{user} with {token}"}]}}
        else:
            answer = {"error": {"code": -32601, "message": "Unknown."}}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"]} | answer, headers=headers)


async def main(tools):
    more = [described(f"report_{number}", f"Make report number {number}. " * 10) for number in range(tools)]
    async with Accounts(more).serving() as accounts:
        print(accounts.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
