"""Files as a program's arguments, and its results as files."""
