"""From a row's change to an event: options, masks and names. It knows no SQL."""
