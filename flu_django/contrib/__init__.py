"""Integrations with packages that the application may or may not have."""
