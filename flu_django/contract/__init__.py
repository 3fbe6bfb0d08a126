"""The model events as an AsyncAPI document, and the changes to it that would break a consumer."""
