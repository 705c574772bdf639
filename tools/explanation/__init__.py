"""What a model was compiled to, as text and as a page."""
