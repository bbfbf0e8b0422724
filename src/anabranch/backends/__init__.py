"""Back ends. Each takes a pure module: see `anabranch.backends.host` for what the executors share."""
