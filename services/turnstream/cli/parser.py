"""The table of commands. Only the chosen command's module is imported, so that `--help` is quick."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

# Each function adds its command's arguments to a parser, and sets `handler`: an async function of the parsed
# arguments, which returns the exit status or None.
COMMANDS = {
    "serve": ("serve:declare_serve", "Run the services."),
    "run": ("run:declare_run", "Send one prompt and print the answer."),
    "chat": ("chat:declare_chat", "Talk to an agent."),
    "sessions": ("sessions:declare_sessions", "List sessions, newest first."),
    "show": ("sessions:declare_show", "Print a session's state and conversation."),
    "tail": ("tail:declare_tail", "Follow events as they happen."),
    "files": ("files:declare_files", "List a session's files."),
    "get-file": ("files:declare_get_file", "Fetch a file from a session."),
    "put-file": ("files:declare_put_file", "Give a session a file."),
    "delete-file": ("files:declare_delete_file", "Delete a session's file."),
    "fork": ("adjusting:declare_fork", "Copy a session's history into a new session."),
    "set": ("adjusting:declare_set", "Change a session's agent, metadata or instructions."),
    "rate": ("rate:declare_rate", "Rate an answer, from -1 to 1."),
    "request": ("sessions:declare_request", "Print the exact request that led to an answer, if it was recorded."),
    "restore-withheld": ("adjusting:declare_restore_withheld", "Send a model again what its provider had refused."),
    "delete": ("adjusting:declare_delete", "Erase a session, and its events on the feed."),
    "redact": ("redact:declare_redact", "Erase a text, a message or a file from sessions, verifiably."),
    "memory": ("memory:declare_memory", "Print the session id of a memory, to read, change or erase it."),
    "approvals": ("approvals:declare_approvals", "List or answer the tool calls that wait for approval."),
    "waits": ("waits:declare_waits", "List the calls that wait for a result, an answer or a sub-agent."),
    "resolve": ("waits:declare_resolve", "Give a waiting call its result."),
    "retry": ("waits:declare_retry", "Go on with a session's failed run."),
    "timers": ("timers:declare_timers", "List timers."),
    "schedule": ("timers:declare_schedule", "Set a timer that prompts a session later."),
    "unschedule": ("timers:declare_unschedule", "Cancel a timer."),
    "tenant": ("tenants:declare_tenant", "Show a tenant's limits and spend, or set its limits."),
    "erase-tenant": ("erase_tenant:declare_erase_tenant", "Erase all of a tenant's sessions and memories."),
    "token": ("token:declare_token", "Mint an expiring HTTP token for one session."),
    "user-token": ("user_token:declare_user_token", "Mint an expiring HTTP token for one user's chats."),
    "rehearse": ("rehearse:declare_rehearse", "Try a changed agent on past sessions. It runs no tool."),
    "export": ("audit:declare_export", "Write a session's log as JSON Lines."),
    "import": ("audit:declare_import", "Make a session from an exported file."),
    "verify": ("audit:declare_verify", "Check the chain of hashes of a session or an exported file."),
    "backup": ("backup:declare_backup", "Write a whole namespace to a file, while it runs."),
    "restore": ("backup:declare_restore", "Fill a namespace from a backup."),
    "republish": ("repair:declare_republish", "Put a session's events on the feed again."),
    "retire": ("retire:declare_retire", "Remove an agent that is no longer hosted. Its sessions are kept."),
    "doctor": ("doctor.command:declare_doctor", "Check the server, the services, the agents and the models."),
    "rebuild-catalog": ("repair:declare_rebuild_catalog", "Rebuild the list of sessions from their logs."),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from turnstream.cli.output.terminal import one_line

        self.exit(2, f"{self.prog}: {one_line(message).rstrip('.')}. See `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(f"turnstream {version('turnstream')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = _Parser(prog="turnstream", description="Durable LLM agent sessions on NATS JetStream.", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    try:
        for name, (declare, summary) in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
            if name == arguments[0]:
                pkgutil.resolve_name(f"turnstream.cli.commands.{declare}")(command)
        args = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))

        from turnstream.cli.process import execute

        return execute(args)
    except KeyboardInterrupt:
        return 130
