"""From a function to the syntax tree that the interpreter runs, and what is known of it beforehand."""
