"""The kernel IR: statements that compute expressions over strided views of buffers."""
