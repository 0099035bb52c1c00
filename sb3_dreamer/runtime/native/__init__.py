"""A CUDA graph's counterpart for a CPU: record a function's tensor operations once, and replay them from C++."""
