"""Puts confirmed events into the history, without ever holding up their delivery."""
