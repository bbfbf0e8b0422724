"""Lowering: from the nodes of a graph to the loop IR."""
