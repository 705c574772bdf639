"""Turns a PyTorch model, an ONNX file or MLIR text into IR."""
