"""The package's own plumbing on a database connection."""
