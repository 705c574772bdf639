"""The torch and loom dialects, and what every level needs to build, print and verify its IR."""
