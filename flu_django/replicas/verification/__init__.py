"""`flu verify`: the source asks questions through its outbox, and the replica's consumer answers them."""
