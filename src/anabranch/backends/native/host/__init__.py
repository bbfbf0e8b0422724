"""What compiled code needs from Python: loading, tiers of specialisation, and threads."""
