"""What `jit` returns, and the precision policy around a target."""
