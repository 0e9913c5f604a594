"""The parts of a run: its inputs, answers, calls and summaries, and who holds the work."""
