"""Request events, and the scope that a request runs in."""
