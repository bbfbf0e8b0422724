"""The world outside a call: what the program reads from it, and what the program leaves in it."""
