"""Inference backends (OpenVINO, torch and ONNX Runtime), and all other code that accesses a device."""
