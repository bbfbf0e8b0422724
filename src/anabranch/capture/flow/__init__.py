"""Control flow: branches and their joins, loops, recursion, exceptions and generators."""
