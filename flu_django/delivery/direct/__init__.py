"""Direct delivery: committed events wait in the memory of the process that made them."""
