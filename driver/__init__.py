"""Takes a model through the passes to something that can run."""
