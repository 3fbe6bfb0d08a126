"""Outbox delivery: an event is a row in the transaction that caused it, until a relay has it confirmed."""
