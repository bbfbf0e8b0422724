"""What the built-in functions and classes do to interpreter values. `registry` says which has which model."""
