"""When a cron line next falls due, by the rules of Debian's cron.

A line that names its minute and hour keeps to the local time: a time that a change of clocks skips falls due when the
change is over, and one that a change repeats falls due once. A line whose minute or hour begins with `*` falls due
whenever the clock shows a time that matches, so never in a skipped hour, and in both passes of a repeated one.
"""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from turnstream.protocol.errors import CommandError

_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_DAY = "|".join([*_DAYS, "[0-7]"])
_DAY_RANGE = re.compile(rf"({_DAY})-({_DAY})(?:/([1-9]))?", re.IGNORECASE)


class UnknownZone(CommandError):
    def __init__(self, timezone: str | None) -> None:
        super().__init__(
            "invalid_request", f"There is no time zone {timezone!r}. Give its IANA name, such as Europe/Berlin."
        )


def plain_line(line: str) -> str:
    """The line as a timer stores it: five fields, and no range of days that runs over the end of the week."""
    fields = _SHORTHANDS.get(line.strip().lower(), line).split()
    return " ".join([*fields[:4], *(",".join(map(_plain_days, days.split(","))) for days in fields[4:])])


def _plain_days(term: str) -> str:
    if not (match := _DAY_RANGE.fullmatch(term)):
        return term
    first, last = (int(day) if day.isdigit() else _DAYS.index(day.upper()) for day in match.group(1, 2))
    if first <= last:
        return term
    return ",".join(_DAYS[day % 7] for day in range(first, last + 8, int(match[3] or 1)))


def next_tick_ms(line: str, timezone: str | None, after_ms: int) -> int:
    try:
        zone = ZoneInfo(timezone or "UTC")
    except (KeyError, ValueError, OSError):
        raise UnknownZone(timezone) from None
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
            "as in '0 9 * * MON', or a shorthand such as '@daily'.",
        ) from None
