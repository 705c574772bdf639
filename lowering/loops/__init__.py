"""From linalg on tensors to loops over memory: bufferization, and a schedule for each kernel."""
