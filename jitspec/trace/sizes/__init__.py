"""Works out, beside a recording, how its sizes depend on those that vary.

The recording itself stays as it is, with plain ints everywhere. `table` keeps the general form of each value
and node on the side, and `rewrite` puts those into the finished trace. Whatever the table does not cover pins
the sizes that it touches.

| Part | Its job |
| --- | --- |
| `variation` | Decides which sizes, strides and ints of the inputs become variables |
| `table` | The general specs and operands, which it gets from the shape rules |
| `rerun`, `shadows` | Make a torch call again on symbolic sizes, to see how its C++ computed its operands |
| `scans` | Gives a scan's node its length as a size, and makes its body general |
| `rewrite` | Turns the recorded trace into the general one |
"""
