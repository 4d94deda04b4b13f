"""Small tensor and array operations that every layer may use."""
