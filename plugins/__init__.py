"""Custom ops: one package per op family, with its declarations, PyTorch references and Triton kernels.

A family's `stages.json` maps each op and kernel name to its profiling stage. It is a data file because the profiler
must run where PyTorch and Triton are not installed.
"""
