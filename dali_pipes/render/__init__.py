"""Turns a plan and decoded planes into the kernels' arguments, and runs them on a device."""
