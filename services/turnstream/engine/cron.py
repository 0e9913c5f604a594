"""When a cron line next falls due, by the rules of Debian's cron.

A time that a change of clocks skips falls due when the change is over. One that a change repeats falls due once.
"""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from turnstream.protocol.errors import CommandError


def next_tick_ms(line: str, timezone: str | None, after_ms: int) -> int:
    try:
        zone = ZoneInfo(timezone or "UTC")
    except (KeyError, ValueError, OSError):
        raise CommandError(
            "invalid_request", f"There is no time zone {timezone!r}. Give its IANA name, such as Europe/Berlin."
        ) from None
    try:
        if len(line.split()) != 5:
            raise CronSimError("Wrong number of fields")
        # In the hour that a change of clocks repeats, the first tick may be one of the hour's first pass.
        for tick in CronSim(line, datetime.fromtimestamp(after_ms // 1000, zone)):
            if (tick_ms := int(tick.timestamp()) * 1000) > after_ms:
                return tick_ms
        raise CronSimError("It never falls due")
    except CronSimError as error:
        raise CommandError(
            "invalid_request",
            f"The cron line {line!r} cannot be used: {error}. Give minute, hour, day of month, month and day of week, "
            "as in '0 9 * * MON'.",
        ) from None
