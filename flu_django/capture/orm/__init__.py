"""Observes the writes of Django's ORM, and sends `rows_changed`. It knows no event."""
