"""Hands events from queues to their handlers: subscriptions, runner, inbox, parking and lag."""
