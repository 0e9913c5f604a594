"""Telling the user of a reader that it is waiting, and that it has gone on."""

import logging
import time

QUIET_FOR_S = 3.0
"""A restart or an election is over sooner, and is not worth a warning."""

_log = logging.getLogger(__name__)


class Outage:
    """A series of failed attempts. It is logged once when it has lasted, and once when it ends."""

    def __init__(self, reader: str) -> None:
        self._reader, self._began, self._logged = reader, time.monotonic(), False

    @property
    def lasted_s(self) -> float:
        return time.monotonic() - self._began

    def goes_on(self, cause: object) -> None:
        if not self._logged and self.lasted_s >= QUIET_FOR_S:
            self._logged = True
            _log.warning("%s is waiting, and will go on where it stopped. %s", self._reader, cause)

    def ends(self) -> None:
        if self._logged:
            _log.warning("%s goes on, after waiting %.0f s.", self._reader, self.lasted_s)
