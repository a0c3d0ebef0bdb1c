"""Exporting a model for ONNX Runtime or MONAI."""
