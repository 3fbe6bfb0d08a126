"""Events that wait in the database: for a retry, for a newer worker, or behind another of their key."""
