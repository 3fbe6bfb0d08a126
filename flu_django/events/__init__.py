"""The event, its wire format, masking and scopes. Knows no Django model and no broker."""
