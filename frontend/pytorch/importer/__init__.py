"""Turns an exported graph into the torch dialect."""
