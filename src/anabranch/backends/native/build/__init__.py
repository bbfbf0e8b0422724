"""From C source to a library in this process: the compiler, the cache and linking."""
