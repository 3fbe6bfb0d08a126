"""A project whose one job inserts a row, run by our worker or by that of a task queue."""
