"""The renderer: from the loop IR to C. Nothing else in the generator spells any."""
