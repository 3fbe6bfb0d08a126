"""Everything that speaks to a broker. No other package imports kombu."""
