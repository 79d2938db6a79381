"""Reading, searching and editing ONNX models. Nothing here runs one."""
