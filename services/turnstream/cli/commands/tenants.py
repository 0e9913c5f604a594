"""`turnstream tenant`."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from msgspec import UNSET

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, whole_number
from turnstream.cli.output.terminal import Screen, one_line, print_json
from turnstream.protocol.replies import TenantInfo

_DEFAULT = "default"


def declare_tenant(parser: ArgumentParser) -> None:
    parser.epilog = f"A limit of `{_DEFAULT}` goes back to the one under [tenants] in the configuration."
    parser.add_argument("tenant", metavar="TENANT")
    parser.add_argument("--max-runs", type=_runs, default=UNSET, metavar="N", help="set how many may work at once")
    parser.add_argument("--monthly-cost", type=_cost, default=UNSET, metavar="AMOUNT", help="set its cap")
    parser.add_argument("--max-bytes", type=_bytes, default=UNSET, metavar="N", help="set what its files may take")
    parser.add_argument("--month", type=_month, metavar="YYYY-MM", help="show that month's spend; default: this one's")
    add_common_options(parser)
    parser.set_defaults(handler=tenant)


async def tenant(args: Namespace) -> None:
    async with service(args) as client:
        if (args.max_runs, args.monthly_cost, args.max_bytes) != (UNSET, UNSET, UNSET):
            await client.set_tenant(
                args.tenant, max_runs=args.max_runs, monthly_cost=args.monthly_cost, max_bytes=args.max_bytes
            )
        info = await client.get_tenant(args.tenant, month=args.month)
    if args.json:
        print_json(info.raw)
    else:
        _print(info)


def _print(info: TenantInfo) -> None:
    screen = Screen()
    for name, value in (
        ("tenant", one_line(info.tenant)),
        ("max runs", "no limit" if info.max_runs is None else f"{info.max_runs:,}"),
        ("monthly cost", "no cap" if info.monthly_cost is None else _amount(info.monthly_cost)),
        ("month", info.month),
        ("cost", _amount(info.cost)),
        ("tokens", f"{info.usage.total_tokens:,}"),
    ):
        screen.line(f"{name:<14}{value}")
    if info.file_bytes or info.max_bytes is not None:
        limit = "" if info.max_bytes is None else f" of {info.max_bytes:,}"
        screen.line(f"{'files':<14}{info.file_bytes:,}{limit} bytes")


def _amount(cost: float) -> str:
    return f"{cost:,.6f}".rstrip("0").rstrip(".")


def _runs(text: str) -> int | None:
    if text != _DEFAULT and not whole_number(text):
        raise ArgumentTypeError(f"give 1 or more, or {_DEFAULT}")
    return None if text == _DEFAULT else int(text)


def _bytes(text: str) -> int | None:
    return None if text == _DEFAULT else whole_number(text)


def _cost(text: str) -> float | None:
    if text != _DEFAULT and not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and math.isfinite(float(text))):
        raise ArgumentTypeError(f"give an amount such as 49.50, or {_DEFAULT}")
    return None if text == _DEFAULT else float(text)


def _month(text: str) -> str:
    if not re.fullmatch(r"[0-9]{4}-(0[1-9]|1[0-2])", text):
        raise ArgumentTypeError(f"{text[:80]!r} is not a month such as 2030-01")
    return text
