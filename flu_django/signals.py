"""Signals that an application can listen to. Each is sent with `event` and `error`."""

from django.dispatch import Signal

event_abandoned = Signal()
event_parked = Signal()
