"""Reading the history, sending its events again, and erasing them. `delivery.recording` writes it."""
