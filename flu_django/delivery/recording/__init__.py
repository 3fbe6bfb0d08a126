"""Copies committed events from the outbox to the history, without ever holding up their delivery."""
