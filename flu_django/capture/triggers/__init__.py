"""Capture by PostgreSQL's triggers. They write changes to the outbox, and the relay has events built of those."""
