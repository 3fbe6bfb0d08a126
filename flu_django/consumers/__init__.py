"""Hands the events of queues to their handlers.

    intake/      takes a queue's events ahead, from a broker or from the queue table
    worker/      decides which event each thread takes, and ends the calls that overrun
    queue/       the queue table, the lanes that keep events in order, retries and parking
    handlers/    subscriptions, and one call of a handler with its row in the inbox

`consumer.py` puts them together, and `housekeeping.py` does their chores. Each folder imports only those below it.
"""
