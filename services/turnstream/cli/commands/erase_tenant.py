"""`turnstream erase-tenant`. It keeps no state: what is left of the tenant is what is left to do."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options
from turnstream.cli.output.terminal import Progress, Screen, one_line, print_json
from turnstream.client import Client
from turnstream.protocol.errors import CommandError

MAX_PASSES = 5
_MAX_FAILURES = 20


def declare_erase_tenant(parser: ArgumentParser) -> None:
    parser.epilog = "If it is interrupted, run it again. The tenant's limits and its total spend are kept."
    parser.add_argument("tenant", metavar="TENANT")
    parser.add_argument("--yes", action="store_true", help="erase them; without this, they are only counted")
    add_common_options(parser)
    parser.set_defaults(handler=erase_tenant)


async def erase_tenant(args: Namespace) -> None:
    name = one_line(args.tenant)
    with Progress("Erasing", "sessions") as progress:
        async with service(args) as client:
            erasure = Erasure(client, args.tenant, progress)
            if args.yes:
                await erasure.run()
            elif count := len(await erasure.remaining()):
                raise CommandError(
                    "invalid_request",
                    f"Nothing was erased. Sessions of {name}: {count:,}. Add --yes to erase them for good.",
                )
    if args.json:
        print_json({"tenant": args.tenant, "erased": erasure.erased})
    else:
        Screen().line(f"The tenant {name} has no sessions left. Sessions erased: {erasure.erased:,}.")


class Erasure:
    def __init__(self, client: Client, tenant: str, progress: Progress) -> None:
        self._client, self._tenant, self._progress = client, tenant, progress
        self.erased = 0

    async def remaining(self) -> list[str]:
        """The oldest first. A parent that saw its sub-agent deleted would go on, and call its model and its tools.

        Memories come last, since a session that still runs would make its memory again.
        """
        sessions = [info.session_id async for info in self._client.sessions(tenant=self._tenant)]
        memories = [info.session_id async for info in self._client.sessions(tenant=self._tenant, memories=True)]
        return sessions[::-1] + memories

    async def run(self) -> None:
        """Sessions may be made meanwhile, such as a run's sub-agents, so it ends only when it finds none."""
        passes = 0
        while session_ids := await self.remaining():
            if (passes := passes + 1) > MAX_PASSES:
                raise CommandError(
                    "busy", "Sessions are still being made for this tenant. Stop what makes them, and run this again."
                )
            await self._erase(session_ids)

    async def _erase(self, session_ids: list[str]) -> None:
        """One at a time, since more at once are no faster and slow other tenants' runs. It goes on past a failure."""
        total, failures = self.erased + len(session_ids), []
        for session_id in session_ids:
            try:
                await self._client.request("delete", {"wait": True}, session_id)
            except CommandError as error:
                if error.code != "not_found":
                    failures.append(f"{session_id} is left: {error.message}")
                    if len(failures) < _MAX_FAILURES:
                        continue
                    break
            self.erased += 1
            self._progress(self.erased, total)
        if failures:
            raise CommandError(
                "unavailable", f"Sessions erased: {self.erased:,} of {total:,}. {failures[0]} Then run this again."
            )
