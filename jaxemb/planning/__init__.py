"""Compiling a job for accelerators without having them, and what the result would cost."""
