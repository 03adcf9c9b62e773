"""8 and 4 bits, made as a model loads or beforehand."""
