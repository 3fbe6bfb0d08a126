"""Capture by PostgreSQL's triggers. They write changes to the outbox, and the sender has events built of those."""
