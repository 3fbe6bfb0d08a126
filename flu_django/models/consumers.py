"""What consumers remember."""
