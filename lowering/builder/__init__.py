"""Builds arith, scf and vector IR from ordinary Python expressions."""
