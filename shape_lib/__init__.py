"""Shape and dtype transfer functions, and the symbolic integers they compute with."""
