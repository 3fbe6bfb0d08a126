"""How a queue's events reach its schedule, and are acked."""
