"""`flu verify`: the source asks questions through its outbox, and the replica's consumer answers them."""

# The kind of the events that hold the questions.
QUESTION = "verification"
