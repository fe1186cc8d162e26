"""Text and output. Both are left to the epilogue, so that an abandoned hit has shown nothing.

| Module | Its job |
| --- | --- |
| `text` | Follows strings that are made from values that vary |
| `effects` | Notes output and deferred calls, and has the epilogue repeat them |
| `printing`, `logs`, `bars` | The rules for `print` and files, for `logging`, and for tqdm |
| `snapshots` | Operands that yield an object as it is now, however the call goes on |
| `sinks`, `links`, `footprint` | What receives the output, and whether it could tell that it comes late |
"""
