"""Copies of another service's entities: how they are kept, and how they are proven equal."""
