"""A read model, kept from the shop's events alone, as another team's service would keep it."""
