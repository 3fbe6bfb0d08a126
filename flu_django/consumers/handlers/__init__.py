"""Which handlers want an event, and how each is called once."""
