"""Every error that the package raises or hands to a callback."""

from django.core.exceptions import ImproperlyConfigured


class FluError(Exception):
    """Root of every error that the package raises."""


class ConfigurationError(FluError, ImproperlyConfigured):
    """A setting, or an option of a decorator, is wrong."""


class InvalidEventError(FluError, ValueError):
    """An event cannot be written in, or read from, the wire format."""


class MissingFieldError(FluError, KeyError):
    """An event was asked about a field that it does not carry."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the sentence.


class OutageError(FluError):
    """The broker cannot be reached, or does not answer."""


class RefusedError(FluError):
    """The broker answered, and would not take the event."""
