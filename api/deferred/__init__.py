"""What `accelerate` does: it runs the user's Python, and puts off the work on pixels."""
