"""What stateful programs are made of: templates of source text, and random choices among them.

A program is a function `f(x, y, t)` over 4x4 matrices and the state `s`, and a script that calls it.
`stateful_world.py` defines the names that they use. To cover something new, add a template.
"""

import re
from typing import NamedTuple

# The function. `{a}`, `{b}` and `{c}` are matrices, `{target}` is one to write to, `{v}` is a new variable.

STATE = "s.a s.b s.h s.w s.w s.w s.u s.queue[0] s.table['k'] s.stack[-1] s.big[1:5] s.big[2:6]".split()

ARITHMETIC = (
    "{a} + {b}",
    "{a} * {b}",
    "{a} * {number}",
    "{a} @ s.w",
    "({a} @ {b}).tanh()",
    "F.linear({a}, s.w, s.u[0]).sin()",
    "F.linear({a}.reshape(2, 2, 4), s.w, s.u[0]).view(4, 4)",
    "torch.addmm({a}, {b}, s.u).tanh()",
    "{a} / (1 + {b}.square())",
    "{a}.sigmoid()",
    "{a}.relu()",
    "F.gelu({a})",
    "{a}.clone()",
    "{a}.flip(0)",
    "{a}.roll(1, 1)",
    "{a}.cumsum(1)",
    "{a}.softmax(0)",
    "{a} - {b}.mean(1, keepdim=True)",
    "sum([{a}, {b}, {c}])",
    "torch.where({a} > 0.1, {b}, {c})",
    "torch.cat([{a}[:2] * 2, {b}[2:].tanh()])",
    "torch.stack([{a}[0] + 1, {b}[1], {c}[:, 0].cos(), {a}.mean(0)])",
    "F.pad({a}[1:], (0, 0, 0, 1))",
    "F.layer_norm({a}, (4,), s.u[1])",
    "F.conv2d({a}[None, None], s.w[None, None, :3, :3], padding=1)[0, 0]",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {c}[None])[0]",
    "torch.eye(4, dtype=dtype)",
    "torch.tensor([[1, 2, 3, 4]] * 4, dtype=dtype)",
)
VIEWS = (
    "{a}",
    "{a}.t()",
    "{a}[:]",
    "{a}[1].expand(4, 4)",
    "{a}.contiguous()",
    "{a}.to(dtype)",
    "{a}.reshape(2, 8).view(4, 4)",
    "{a}.unsqueeze(0)[0]",
)
WRITES = (
    "{target}.add_({a})",
    "{target}.add_(({a} @ s.w).tanh())",
    "{target}.add_({a}.sin(), alpha=0.5)",
    "{target}.sub_(s.w)",
    "{target}.mul_({a}.sigmoid())",
    "{target}.mul_({number})",
    "{target}.copy_({a})",
    "{target}.copy_(({target} @ {a}).tanh())",
    "{target}.copy_(torch.cat([{target}[2:], {a}[:2]]))",
    "{target}.addcmul_({a}.cos(), {b}.sin(), value=0.5)",
    "{target}.zero_()",
    "{target}.tanh_()",
    "{target}.clamp_(-0.9, 0.9)",
    "F.relu({target}, inplace=True)",
    "{target}.masked_fill_({a} > 0.3, 0.5)",
    "{target}.diagonal().fill_(1)",
    "{target}.t()[{row}].sub_({a}[0].sin())",
    "{target}[{row}] = {a}[1]",
    "{target}[:, 1:3] *= 0.5",
    "{target}[1:] = {target}[:-1].clone()",
    "{target}[2, 2] = {number}",
    "{target}[{target} < -0.2] = 0.25",
    "torch.tanh({a}.detach() * 2, out={target})",
)
NUMBERS = ("2", "0.5", "0.5", "t", "s.rate", "s.count", "(t * 2 - s.rate)", "len(s.table)")
CONDITIONS = (
    "{a}[0, 0] > 0.723",
    "({a}[1] > 0.07).any()",
    "{a}.detach()[2, 1].item() > -0.61",
    "t > 0.6",
    "s.flag",
    "x is y",
    "s.a is s.b",
    "'z' in s.table",
    "{a}.requires_grad",
)

# Each program draws on a few of these families, so that one which cannot be compiled spoils only some.
STATEMENTS = {
    "views": tuple("{v} = " + view for view in VIEWS),
    "writes": WRITES,
    "indices": (
        "{v} = {a}[s.rows]",
        "{v} = {a}.index_select(1, s.rows)",
        "{v} = {a}.gather(0, s.rows.expand(4, 4))",
        "{v} = {a}.index_add(0, s.rows, {b})",
        "{v} = F.embedding(s.rows, s.w)",
        "{v} = {a} * F.cross_entropy({b}, s.rows)",
        "{target}.index_add_(0, s.rows, {a}.sin())",
        "{target}.index_copy_(0, s.order[:2], {a}[:2].sin())",
        "{target}.scatter_(1, s.order[:, None], {a}[:, :1].sin())",
        "{target}[s.order[:2]] = {a}[:2] + 1",
    ),
    "bounds": (
        "{v} = {a}[s.length] * {b}",
        "{v} = {a}[: s.length].sum(0) + {b}",
        "{v} = {a}.narrow(0, s.length, 1) + {b}",
        "{target}[s.length :] = 0",
        "{target}[:, : s.length] = {a}[0, 0].sin()",
        "{target}[s.length] = {a}[0].tanh()",
        "{target}[s.length.item()] += 1",
    ),
    "detaching": (
        "{v} = {a}.detach()",
        "{v} = {a}.data",
        "{v} = {a} * {b}.data",
        "{v} = {a} + ({b}.tanh() - {a}).detach()",
        "{v} = {a}.sin().detach(); {v} += {b} - {b}.detach()",
        "{target}.detach_()",
        "s.h.detach_()",
        "{target}.detach().mul_(0.5)",
        "{target}.data.mul_(0.5)",
    ),
    "no_grad": (
        "with torch.no_grad(): {v} = {expression}",
        "with torch.no_grad(): {v} = {view}",
        "with torch.no_grad(): {write}",
        "with torch.no_grad(): s.b.lerp_({a}.tanh(), 0.25)",
        "with torch.no_grad(): s.u.mul_(0.9)",
    ),
    "draws": (
        "{v} = torch.randn(4, 4, dtype=dtype)",
        "{v} = {a} + torch.randn_like({b})",
        "{v} = F.dropout({a}, 0.25)",
        "{v} = {a} * torch.bernoulli({b}.detach().sigmoid())",
        "{v} = {a}[torch.randperm(4)]",
        "{v} = {a} if torch.rand(()) < 0.8 else {b}",
        "{target}[0].normal_()",
    ),
    "branches": (
        "{v} = {expression} if {condition} else {a}",
        "if {condition}: {write}",
        "{v} = {a} * {b}.detach()[0, 1].item()",
    ),
    "several results": (
        "{v} = {a}.sort(dim=0, stable=True).values",
        "{v} = {a}.topk(2).values.repeat(1, 2)",
        "{v} = {a} - {b}.max(1, keepdim=True).values",
        "{v} = {a} * torch.std_mean({b}, 0)[1]",
        "{v} = {a} * torch.var_mean({b}, 1)[0]",
        "{v} = {a} * torch.linalg.eigh({b} + {b}.t()).eigenvalues",
        "values, {v} = torch.linalg.eigh(F.pad({a}[:2] @ {a}[:2].t(), (0, 2, 0, 2))); {v2} = values.diag()",
        "spread, mean = torch.std_mean({a}, 0); {v}, {v2} = spread.diag(), mean.diag()",
        "{v} = {a}.unbind(1)[{row}] + {b}",
        "{v} = {a}.chunk(2)[1].repeat(2, 1)",
        "{v}, {v2} = torch.cat([{a}, {b}], 1).tanh().chunk(2, 1)",
        "{v}, {v2} = torch.lstm_cell({a}, ({b}, {c}), s.w.repeat(4, 1), s.u.repeat(4, 1))",
        "{v} = F.batch_norm({a}, s.mean, s.variance, s.u[0], training=s.flag)",
    ),
    "like": (
        "{v} = torch.zeros_like({a})",
        "{v} = {a} + torch.ones_like({b})",
        "{v} = {a} * torch.full_like({b}, 0.5)",
        "{v} = torch.empty_like({a}).copy_({b})",
        "{v} = {a}.new_ones(4, 4)",
        "m, n = {a}.cos(), {b}.sin(); {v}, {v2} = m + torch.randn_like(n), m * n",
        "{v} = {a}[0].expand_as({b}) * 2",
        "{v} = {a}.type_as({b})",
    ),
    "scan": (
        "{v} = scan(lambda h, row: ((h @ s.w + row).tanh(), None), {a}, {b})[0]",
        "{v} = scan(lambda h, row: ((h * row).sin(), h + row), {a}[0], {b}, reverse=True)[1]",
        "{v}, {v2} = scan(lambda h, row: ((h @ s.w + row).tanh(), h[0] * row), {a}, {b})",
        "{v} = {a} + sum(scan(lambda h, row: ((h * row).tanh(),) * 2, {b}[0], {c}))",
        "{v}, ys = scan(lambda h, row: ((h @ {c} + row).tanh(),) * 2, {a}, {b}); {v2} = ys.mean(0)",
    ),
    "python state": (
        "s.a = {a}.detach()",
        "s.a, s.b = s.b, s.a",
        "{v} = s.h = (s.h @ s.w + {a}).tanh()",
        "s.kept = {a}",
        "s.queue.append({a}.detach())",
        "s.queue.rotate()",
        "s.table['k'] = {a}.detach()",
        "s.table.pop('z', None)",
        "s.table.setdefault('z', 1)",
        "s.stack.append({a}.detach())",
        "s.stack[0] = {a}.detach()",
        "s.log.append({a}.detach()[1, 1].item())",
        "s.rate = s.rate * 0.9 + 0.06",
        "s.count = 3 - s.count",
    ),
}
FAVOURED = ("writes", "writes", "writes", "views", "detaching", "several results", "like")
# A whole training step has one line of each group. `{loss}` depends on a weight.
TRAINING_STEP = (
    (
        "pass",
        "s.optimizer.zero_grad()",
        "s.optimizer.zero_grad()",
        "s.optimizer.zero_grad(set_to_none=False)",
    ),
    (
        "{v} = {loss}; {v}.mean().backward()",
        "{v} = {loss}; {v}.backward({b}.detach())",
        "{v} = {loss}; {v}.square().mean().backward(retain_graph=True)",
        "{v} = {loss}; {v}.mean().backward(inputs=[s.w])",
        "{v} = {loss}; (s.w.grad,) = torch.autograd.grad({v}.mean(), s.w)",
        "{v} = {loss}; torch.autograd.grad({v}.sum(), s.w, create_graph=True)[0].cos().mean().backward()",
        "{v} = {loss}; s.kept = {v}.mean() - ({b} * s.u).cos().sum(); s.kept.backward()",
    ),
    ("pass", "torch.nn.utils.clip_grad_norm_([s.w, s.u], 0.5)", "if {condition}: s.u.grad = None"),
    ("pass", "s.optimizer.step()", "s.optimizer.step()", "s.optimizer.step(); s.optimizer.zero_grad()"),
)
LOSSES = ("({a} @ s.w).tanh()", "F.linear({a}, s.w, s.u[0]).sin()", "({a} * s.w[s.rows]).sin()")
RESULTS = (
    "{view}",
    "{expression}",
    "{a}[1:3]",
    "{a}[:, 1:2] * 2",
    "{a}.square().mean()",
    "{a}.detach()",
    "{a}.topk(2).values",
    "{a}.topk(2).indices",
    "{a}.argmax(1)",
)

# The script.

PLAIN_ARGUMENTS = (
    "x, y = leaf(), new()",
    "x, y = leaf(), leaf()",
    "x, y = new(), new()",
    "p = leaf(); x, y = p * 2, new()",
    "p = leaf(); x, y = p.tanh(), p + 1",
    "x, y = new().t().requires_grad_(training), leaf().t()",
)
ALIASED_ARGUMENTS = (
    "x = y = leaf()",
    "p = leaf(); x = y = p * 2",
    "y = leaf(); x = y * 2",
    "x = leaf(); y = x.t()",
    "x = leaf(); y = x.detach()",
    "p = leaf(); x = p * 2; y = x.data",
    "p = leaf(6, 4); x, y = p[:4], p[2:]",
    "p = leaf(6, 4); base = p * 2; x, y = base[:4], base[2:]",
    "p = leaf(4, 8); base = p * 2; x, y = base[:, ::2], base[:, 1::2]",
    "base = new(6, 4); x, y = base[:4].detach().requires_grad_(training), base[2:]",
    "p = leaf(4); x, y = p.expand(4, 4), new()",
    "x, y = leaf(), s.a",
    "x, y = leaf(), s.a[:]",
    "x, y = leaf(), s.w",
    "x, y = s.big[3:7], leaf()",
)
# The first group leaves the guards true, so it can be frequent.
NEW_VALUES = (
    "s.w.data.mul_(-0.9)",
    "with torch.no_grad(): s.u.copy_(new())",
    "s.w.grad = s.u.grad = None",
    "s.rows = torch.randint(4, (4,))",
    "s.order.copy_(torch.randperm(4))",
    "s.big.detach().numpy()[:] *= -1",
)
NEW_STATE = (
    "s.flag = not s.flag",
    "s.table['z'] = 2",
    "s.rate = 0.25",
    "s.b = s.a",
    "s.b = s.a[:]",
    "s.w = leaf()",
    "s.u.requires_grad_(training and not s.u.requires_grad)",
    "s.length = torch.tensor({row})",
    "s.length.fill_(7)",
    "s.rows[2] = 9",
    "s.rows[1] = -1",
    "s.order[1] = -6",
)
# `{some}` is a few outputs, `{inputs}` a few of the tensors that they come from, `{wanted}` a few of either.
FIRST_ORDER = (
    "backward({some}, retain_graph={retain})",
    "gradients({some}, {inputs}, retain_graph={retain})",
    "gradients(out, [x, y, p, s.w, s.u], retain_graph={retain})",
)
PASSES = {
    "partial": (
        "backward({some}, inputs={inputs}, retain_graph={retain})",
        "gradients({some}, {wanted}, retain_graph={retain})",
        "gradients([s.kept, s.h, s.a, x], {wanted}, retain_graph={retain})",
    ),
    "second order": (
        "gradients({some}, {wanted}, create_graph=True); gradients(grads, {wanted}, retain_graph={retain})",
        "gradients(out, [x, s.w], create_graph=True); backward([*grads, *{some}], retain_graph={retain})",
    ),
    "batched": ("gradients({some}, {inputs}, is_grads_batched=True, retain_graph={retain})",),
    "tangent layouts": (
        "backward([each.sum() for each in tracked({some})], retain_graph={retain})",
        "gradients([each.sum() for each in tracked({some})], {inputs}, retain_graph={retain})",
        "gradients([each.t() for each in tracked({some})], {inputs}, retain_graph={retain})",
    ),
}
HOOKS = ("hook({tensor})", "hook({tensor}, scale=2)", "retain_grad({tensor})")
CHANGES = (
    "{tensor}.mul_(2)",
    "{tensor}.add_(s.u[0, 0])",
    "with torch.no_grad(): {tensor}.mul_(2)",
    "{tensor}.detach().add_(1)",
    "{tensor}.data.mul_(2)",
    "{tensor}.detach_()",
)
INPUTS = ("x", "x", "y", "p", "s.w", "s.w", "s.u", "s.h")


class Step(NamedTuple):
    """One line of a script."""

    source: str
    checked: bool = True  # whether everything is compared after it, or only its exception
    changes: str | None = None  # the tensor that it changes in place


def variables(statements):
    return list(dict.fromkeys(re.findall(r"\bv\d+\b", "\n".join(statements))))


def fill(template, draw):
    """Replace each `{blank}` by `draw(blank)`. A blank that comes twice gets the same text."""
    blanks = dict.fromkeys(re.findall(r"{(\w+)}", template))
    return template.format_map({blank: draw(blank) for blank in blanks})


class FunctionWriter:
    def __init__(self, rng):
        self.rng = rng
        self.statements = []
        self._families = rng.choices([*STATEMENTS, *FAVOURED], k=rng.randint(1, 4))
        self._other_targets = rng.choice([[], [], [["x", "y"]], [["x", "y"], STATE]])

    def statement(self):
        if self.rng.random() < 0.4:
            return fill("{v} = {expression}", self._draw)
        return self._one_of(STATEMENTS[self.rng.choice(self._families)])

    def training_step(self):
        return [self._one_of(group) for group in TRAINING_STEP]

    def results(self):
        last = variables(self.statements)[-1:]
        others = [self._one_of(self.rng.choice([RESULTS, ["{a}"]])) for _ in range(self.rng.randint(0, 3))]
        return (last + others) or ["x"]

    def _one_of(self, templates):
        return fill(self.rng.choice(templates), self._draw)

    def _draw(self, blank):
        rng, made = self.rng, variables(self.statements)
        match blank:
            case "v":
                return f"v{len(made)}"
            case "v2":
                return f"v{len(made) + 1}"
            case "target" if made:
                return rng.choice(rng.choice([made[-3:], *self._other_targets]))
            case "a" | "b" | "c" | "target":
                names = ["x", "y", *made]
                return rng.choice(rng.choice([names[-2:], names, STATE]))
            case "row":
                return rng.randrange(4)
        tables = {
            "expression": ARITHMETIC,
            "loss": LOSSES,
            "view": VIEWS,
            "write": WRITES,
            "number": NUMBERS,
            "condition": CONDITIONS,
        }
        return self._one_of(tables[blank])


class ScriptWriter:
    """Most calls of one script are alike, so that they hit. The others test the guards."""

    def __init__(self, rng, training):
        self.rng, self._training = rng, training
        self._arguments = rng.choice(rng.choice([PLAIN_ARGUMENTS, PLAIN_ARGUMENTS, ALIASED_ARGUMENTS]))
        self._other_arguments = rng.choice(PLAIN_ARGUMENTS + ALIASED_ARGUMENTS)
        self._reset = rng.choice(
            ["renew_state()", "renew_state()", "renew_state()", "detach_state()", "pass"]
        )
        self._floats = rng.choice([[0.3], [0.3], [0.3], [0.3, 0.7, 0.9, 1.3, 0.45]])
        self._uses_no_grad = not training and rng.random() < 0.5
        self._passes = [FIRST_ORDER, *rng.sample(list(PASSES.values()), rng.randint(0, 3))]
        self._hook_rate, self._change_rate = rng.choice([0, 0.5]), rng.choice([0, 0.3])
        self._outputs = []

    def suit_training_step(self):
        """Hooks and history from outside make such a call eager, so they have to be the exception."""
        self._arguments, self._reset = self.rng.choice(PLAIN_ARGUMENTS[:3]), "renew_state()"
        self._hook_rate /= 4

    def trial(self):
        """A usual call, with a backward pass from all its results."""
        return [Step(line, checked=False) for line in (self._arguments, self._call(), "backward(out)")]

    def calls(self, count, results):
        self._outputs = [f"out[{index}]" for index in range(results)]
        calls = [
            [*self._preparation(), Step(self._call(varied=True)), *self._scenario()] for _ in range(count)
        ]
        output = self.rng.choice(self._outputs)
        calls[-1].append(Step(f"{output}.mul_(2)", checked=False, changes=output))
        return calls

    def _call(self, varied=False):
        is_unusual = varied and self.rng.random() < 0.03
        if self._uses_no_grad != is_unusual:
            return "with torch.no_grad(): out = f(x, y, t)"
        return "out = f(x, y, t)"

    def _preparation(self):
        rng = self.rng
        lines = [f"begin_call(seed={rng.randrange(10_000)}, t={rng.choice(self._floats)})"]
        lines.append(self._reset if rng.random() < 0.95 else "detach_state()")
        lines += rng.sample(NEW_VALUES, rng.randint(0, 2))
        if rng.random() < 0.1:
            lines.append(fill(rng.choice(NEW_STATE), self._draw))
        lines.append(self._arguments if rng.random() < 0.93 else self._other_arguments)
        if self._training and rng.random() < self._hook_rate:
            lines.append(rng.choice(HOOKS).format(tensor=rng.choice(INPUTS)))
        return [Step(line, checked=False) for line in lines if line != "pass"]

    def _scenario(self):
        rng, steps = self.rng, []
        for _ in range(rng.choice([1, 1, 2, 3]) if self._training else 1):
            while self._training and rng.random() < self._hook_rate:
                tensor = rng.choice(rng.choice([INPUTS, self._outputs, self._outputs]))
                steps.append(Step(rng.choice(HOOKS).format(tensor=tensor), checked=False))
            if rng.random() < self._change_rate:
                tensor = rng.choice(rng.choice([["x", "y", "s.w", "s.a"], self._outputs]))
                steps.append(Step(rng.choice(CHANGES).format(tensor=tensor), changes=tensor))
            if self._training:
                steps.append(Step(fill(rng.choice(rng.choice(self._passes)), self._draw)))
        return steps

    def _draw(self, blank):
        match blank:
            case "row":
                return self.rng.randrange(4)
            case "retain":
                return self.rng.random() < 0.6
        names = {"some": self._outputs, "inputs": INPUTS, "wanted": [*INPUTS, *self._outputs * 2]}[blank]
        chosen = dict.fromkeys(self.rng.choices(names, k=self.rng.randint(1, 3)))
        return f"[{', '.join(chosen)}]"
