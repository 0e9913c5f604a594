"""Trying a changed agent on past sessions: `prepare` on a past state with another agent, and a comparison."""

from turnstream.rehearsal.report import RehearsalReport
from turnstream.rehearsal.running import Rehearsal, rehearse

__all__ = ["Rehearsal", "RehearsalReport", "rehearse"]
