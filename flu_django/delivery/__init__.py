"""Moves events from the write that caused them to the broker, or to an operator.

    a write ─▶ rows_changed ─▶ its handler enqueues in the thread's pending buffer            pending.py
                                  │ stored in the outbox, in the same transaction             storing.py
                                  ▼ on_commit drains the buffer, which wakes the sender       process.py
            the one sender that holds the lease publishes every process's rows, in order      sender.py
                                  ├─ confirmed ─▶ the row is deleted, once the history has it recording/
                                  └─ given up ──▶ table, log, callback, signal, admin         abandonment.py

The middleware and Celery's hooks flush at the end of a request or a task, in `flushing.py`. A sender is run by a
thread of the application (`background.py`), or by `flu relay` (`relay.py`).
"""
