"""Running relays and consumers."""
