"""Moves events from the write that caused them to the broker, or to an operator."""
