"""From PyTorch programs and from MLIR text to IR."""
