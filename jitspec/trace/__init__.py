"""Records a call: the operators that it runs, and the Python state that it reads and writes.

| Part | Its job |
| --- | --- |
| `recording`, `loops` | Make the call, with the hooks installed; what `scan` does to a recording |
| `watcher` | Follows the bytecode, and applies a rule before each instruction |
| `outcome`, `epilogue` | Turn what was seen into a trace, once the call has returned |
| `python/` | The rules: what each instruction and builtin reads and writes |
| `output/` | The rules for text, `print`, `logging`, tqdm and `defer` |
| `tensors/` | The rules for calls into torch |
| `gradients/` | The rules for `.grad`, `requires_grad` and backward passes inside the call |
| `transforms/` | The rules for `torch.func` inside the call |
| `state/` | The objects that existed before the call: guards for reads, notes of writes |
| `sizes/` | Works out how the graph depends on the sizes that vary |
| `graph/` | Builds the graph from the operators that reach the dispatcher |
| `blame` | Words a refusal by the user's own line and call |
| `verdict`, `sites`, `invoke`, `refusal` | Small things that the parts above share |
"""

from .blame import LIBRARIES, is_users, short_place
from .recording import Counts, Recording, current, detours, interrupt, why_not
from .refusal import NeedsParts, NeedsSteps, Refusal, refusal_for
from .sizes.variation import Earlier, Variation

__all__ = [
    "LIBRARIES",
    "Counts",
    "Earlier",
    "NeedsParts",
    "NeedsSteps",
    "Recording",
    "Refusal",
    "Variation",
    "current",
    "detours",
    "interrupt",
    "is_users",
    "refusal_for",
    "short_place",
    "why_not",
]
