"""What every other part needs: errors, options, targets, and PyTorch's private API."""
