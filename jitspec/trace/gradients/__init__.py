"""Autograd inside a recorded call. The engine's operators are recorded like any others.

| Module | Its job |
| --- | --- |
| `fields` | Reads and writes of `.grad`, `requires_grad`, `is_leaf` and `grad_fn` |
| `dropping` | Old gradients that the call throws away unread |
| `marks` | Nodes that note where the call did something to autograd that no operator shows |
| `engine` | One backward pass: what it may run into, and what it does to the leaves |
| `general` | How its operators depend on the sizes that vary |
| `versions` | The check that no input which it saved was written through another |
| `history` | What is left of autograd's graph when the call returns, and how a hit rebuilds that |
| `sums` | The part of a spent history that still works, as from `a + b` to `a` |
"""
