"""An MCP server of the 2025 protocol, with no SDK to keep it from being wrong. Its argument is its pages, by cursor."""

import json
import sys

pages = json.loads(sys.argv[1])


def send(message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    match request.get("method"):
        case _ if "id" not in request:
            continue
        case "initialize":
            about = {"name": "by-hand", "version": "1"}
            answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
        case "tools/list" if params.get("cursor", "first") in pages:
            answer = {"result": pages[params.get("cursor", "first")]}
        case "tools/call":
            pages = params["arguments"]
            send({"method": "notifications/tools/list_changed"})
            answer = {"result": {"content": []}}
        case _:
            answer = {"error": {"code": -32601, "message": "Unknown."}}
    send({"id": request["id"]} | answer)
