"""`torch.func` inside a recorded call.

The recorder lies below the transforms, so the graph gets plain operators on plain tensors, and a hit runs no
transform. A wrapper has no value in the graph, so whatever would pass one to a node is refused.
"""
