"""Wraps a program's generated code as a library for C: its functions, and their header."""
