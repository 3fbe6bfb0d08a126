"""The app of a second project, which has a database server of its own and knows the first only by its events."""
