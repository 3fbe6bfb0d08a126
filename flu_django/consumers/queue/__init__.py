"""Events that wait: for their turn, for a retry, for a newer worker, or for an operator."""
