"""A replica of the shop's catalogue in a database of its own, as another team's service would keep it."""
