"""Compiling the GPU programs without a GPU, and checking and timing them on one."""
