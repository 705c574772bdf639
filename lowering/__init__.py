"""From each level to the next: torch to linalg, linalg to loops, loops to LLVM."""
