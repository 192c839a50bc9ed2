"""`Quantized`, and the functions that make one from an array and an array from one."""
