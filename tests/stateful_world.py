"""One side of a comparison: a program's state, the names that its script uses, and what can be observed."""

import collections
import functools
import itertools
import types

import torch
import torch.nn.functional as F

import jitspec

MATRICES = ("a", "b", "h")  # attributes of the state that a function may replace
EXCEPTION = ("exception", "the line")
BROKEN_VIEW = ("broken view", "a tensor")  # torch refuses to use some views once their base has changed


def plain_scan(step, carry, xs, reverse=False):
    ys = []
    for index in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, y = step(carry, xs[index])
        ys.append(y)
    return carry, None if y is None else torch.stack(ys[::-1] if reverse else ys)


def tracked(tensors):
    """Those that take part in autograd, each once. A script may name any tensor, or a missing one."""
    return list(dict.fromkeys(each for each in tensors if each is not None and each.requires_grad))


@functools.cache
def _offsets(shape, strides, start):
    steps = [[index * stride for index in range(size)] for size, stride in zip(shape, strides, strict=True)]
    return frozenset(start + sum(position) for position in itertools.product(*steps))


def overlap(a, b):
    """Whether two tensors have an element in common."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    first, second = (_offsets(each.shape, each.stride(), each.storage_offset()) for each in (a, b))
    return not first.isdisjoint(second)


class World:
    def __init__(self, program, jitted=False):
        torch.manual_seed(0)
        self._dtype, self._training = program.dtype, program.training
        self._hooks, self._hook_calls, self._is_batched = [], {}, False
        self._first_versions = {}
        self.state = types.SimpleNamespace(w=self.leaf(), u=self.leaf(), rate=0.5, count=1, flag=True)
        self.state.length, self.state.rows = torch.tensor(2), torch.tensor([2, 0, 2, 1])
        self.state.order, self.state.log, self.state.kept = torch.tensor([2, 0, 3, 1]), [], None
        self.renew_state()
        if "s.optimizer" in program.function_source():
            self.state.optimizer = torch.optim.SGD([self.state.w, self.state.u], lr=0.05, momentum=0.5)

        scan = jitspec.scan if jitted else plain_scan
        module = {"torch": torch, "F": F, "s": self.state, "dtype": program.dtype, "scan": scan}
        exec(program.function_source(), module)
        self.function = jitspec.jit(module["f"], warmup=program.warmup) if jitted else module["f"]

        self._names = {"torch": torch, "s": self.state, "f": self.function, "training": program.training}
        helpers = [self.new, self.leaf, self.begin_call, self.renew_state, self.detach_state, self.hook]
        helpers += [self.retain_grad, self.backward, self.gradients, tracked]
        self._names.update({helper.__name__: helper for helper in helpers}, out=(), grads=())
        self.begin_call(seed=0, t=0.3)

    # What scripts call

    def new(self, *shape):
        return torch.randn(shape or (4, 4), dtype=self._dtype)

    def leaf(self, *shape):
        return self.new(*shape).requires_grad_(self._training)

    def begin_call(self, seed, t):
        """Drop what the last call left, except its results, which this one must not overwrite."""
        torch.manual_seed(seed)
        names, s = self._names, self.state
        names.update(earlier=names["out"], earlier_grads=names["grads"], out=(), grads=())
        names.update(x=None, y=None, p=None, base=None, t=t)
        for handle in self._hooks:
            handle.remove()
        self._hooks, self._hook_calls = [], {}
        del s.stack[:-1]
        s.log.clear()
        s.kept = None
        for index in (s.length, s.rows, s.order):
            index.remainder_(4)
        if len(s.order.unique()) < 4:  # a write with repeated indices is undefined
            s.order.copy_(torch.arange(4))

    def renew_state(self):
        s = self.state
        for name in MATRICES:
            setattr(s, name, self.new())
        s.big, s.mean, s.variance = self.new(7, 4), self.new(4), self.new(4).exp()
        s.queue = collections.deque([self.new(), self.new()], maxlen=2)
        s.table, s.stack = {"k": self.new()}, [self.new()]

    def detach_state(self):
        s = self.state
        for name in (*MATRICES, "big"):
            setattr(s, name, getattr(s, name).detach())
        s.queue.extend([each.detach() for each in s.queue])
        s.table["k"], s.stack[:] = s.table["k"].detach(), [each.detach() for each in s.stack]
        for name in ("w", "u"):
            if not getattr(s, name).is_leaf:
                setattr(s, name, self.leaf())

    def hook(self, tensor, scale=None):
        name = f"hook {len(self._hooks)}"

        def note(gradient):
            if not self._is_batched:  # a batched gradient cannot leave its backward pass
                calls = self._hook_calls.setdefault(name, [])
                calls.append(_describe_gradient(f"call {len(calls)} of {name}", gradient))
            return None if gradient is None or scale is None else gradient * scale

        self._hooks += [each.register_hook(note) for each in tracked([tensor])]

    def retain_grad(self, tensor):
        for each in tracked([tensor]):
            each.retain_grad()

    def backward(self, outputs, inputs=None, **options):
        outputs, inputs = tracked(outputs), inputs and tracked(inputs)
        if outputs and inputs != []:
            torch.autograd.backward(outputs, self._tangents(outputs), inputs=inputs, **options)

    def gradients(self, outputs, inputs, is_grads_batched=False, **options):
        outputs, inputs = tracked(outputs), tracked(inputs)
        self._names["grads"] = ()
        if is_grads_batched and any(each.retains_grad for each in self._tensors().values()):
            return  # it would leave a batched tensor in `.grad`
        if outputs and inputs:
            self._is_batched = is_grads_batched
            tangents = self._tangents(outputs, batch=(3,) if is_grads_batched else ())
            self._names["grads"] = torch.autograd.grad(
                outputs, inputs, tangents, allow_unused=True, is_grads_batched=is_grads_batched, **options
            )

    def _tangents(self, outputs, batch=()):
        return [torch.randn((*batch, *each.shape), dtype=each.dtype) for each in outputs]

    # What the fuzzer calls

    def run(self, step):
        """Run one line. Returns what can be observed after it, as a dict from (kind, subject) to a value."""
        if step.checked:
            self._note_versions()
        raised, self._is_batched = None, False
        try:
            exec(step.source, self._names)
        except Exception as error:
            raised, self.error = type(error), error
            self._forget_gradients()
        facts = {EXCEPTION: raised}
        if step.checked:
            facts |= self._observe()
        if raised:
            self.detach_state()
        return facts

    def is_private_view(self, name):
        """Whether it is a view of a tensor that nobody else can reach."""
        tensors = self._tensors()
        view = tensors.get(name)
        if view is None or view._base is None:
            return False
        return not any(other is not view and overlap(view, other) for other in tensors.values())

    def _forget_gradients(self):
        """How far a failed backward pass got depends on the order in which the engine took the nodes."""
        self._hook_calls, self._names["grads"] = {}, ()
        for tensor in self._tensors().values():
            tensor.grad = None

    def _tensors(self):
        s, names = self.state, self._names
        found = {name: names[name] for name in ("x", "y", "p", "base")}
        found |= {f"s.{name}": value for name, value in vars(s).items()}
        found["s.table['k']"] = s.table["k"]
        rows = {"out": names["out"], "earlier": names["earlier"], "s.queue": s.queue, "s.stack": s.stack}
        for name, row in rows.items():
            found |= {f"{name}[{index}]": value for index, value in enumerate(row)}
        return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}

    def _note_versions(self):
        """Only changes count: nobody can have saved a result before the call returned it."""
        for tensor in self._tensors().values():
            self._first_versions.setdefault(tensor, tensor._version)

    def _observe(self):
        self._note_versions()
        s, tensors = self.state, self._tensors()
        try:
            leaves = [name for name, tensor in tensors.items() if tensor.is_leaf]
        except RuntimeError as error:
            return {BROKEN_VIEW: str(error)}
        facts = {
            BROKEN_VIEW: None,
            ("python state", "s"): (s.rate, s.count, list(s.table), len(s.stack), len(s.log)),
            ("value", "s.log"): torch.tensor(s.log, dtype=torch.float64).numpy(),
            ("RNG", "the next draw"): torch.rand((), generator=torch.default_generator.clone_state()).item(),
        }
        by_storage = collections.defaultdict(list)
        for name, tensor in tensors.items():
            facts |= _describe(name, tensor)
            facts["version", name] = tensor._version - self._first_versions[tensor]
            facts["is_leaf", name] = name in leaves
            sharing = by_storage[tensor.untyped_storage().data_ptr()]
            facts["identity", name] = [other for other in sharing if tensors[other] is tensor]
            facts["aliasing", name] = [
                (other, tensor.storage_offset() - tensors[other].storage_offset())
                for other in sharing
                if overlap(tensor, tensors[other])
            ]
            sharing.append(name)
            if not name.startswith("earlier"):
                facts |= _describe_gradient(f"{name}.grad", tensor.grad)
        for name in ("grads", "earlier_grads"):
            for index, gradient in enumerate(self._names[name]):
                facts |= _describe_gradient(f"{name}[{index}]", gradient)
        facts["number of calls", "the hooks"] = {name: len(calls) for name, calls in self._hook_calls.items()}
        for call in itertools.chain(*self._hook_calls.values()):
            facts |= call
        return facts


def _describe(name, tensor, prefix=""):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return {
        (prefix + "type", name): (type(tensor), tensor.dtype, tuple(tensor.shape)),
        (prefix + "value", name): tensor.numpy(force=True).copy(),
        (prefix + "requires_grad", name): tensor.requires_grad,
        (prefix + "strides", name): strides,
    }


def _describe_gradient(name, gradient):
    facts = {("gradient is None", name): gradient is None}
    return facts if gradient is None else facts | _describe(name, gradient, prefix="gradient ")
