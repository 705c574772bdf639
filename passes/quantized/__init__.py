"""The passes that make a quantized model compute in integers."""
