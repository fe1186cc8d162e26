"""The kernels for a `Convolve`: direct, by Winograd's algorithm, and depthwise."""
