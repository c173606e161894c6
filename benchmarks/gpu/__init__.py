"""Proves and measures the GPU path, which CI cannot run: `python -m dali_pipes.benchmarks.gpu`.

Unlike the rest of the suite, these look inside the loader, to time its kernel and tune its parts.
"""
