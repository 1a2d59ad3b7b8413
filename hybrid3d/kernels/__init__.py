"""Triton kernels, one operation to a file, each beside the plain torch version that a CPU runs.

Importing Triton needs no GPU: a kernel is compiled at its first launch.
"""
