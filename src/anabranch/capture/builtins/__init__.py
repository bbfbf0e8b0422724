"""What Python's built-in functions and classes do to interpreter values. `registry` holds the tables."""
