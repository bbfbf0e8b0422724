"""Between the Python values of a call and the flat values of a graph."""
