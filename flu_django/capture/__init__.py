"""Makes events: from model writes, requests, exports and `publish`."""
