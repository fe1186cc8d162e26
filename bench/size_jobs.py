"""Inference jobs whose sizes keep changing. `jobs.py` describes the form of a job."""

import random

import torch
from torch import nn

from bench.library_models import MINILM


def draw(i):
    """Private generators for step i: one for sizes and one for data."""
    return random.Random(i), torch.Generator().manual_seed(i)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        eos_token_id=None,
        pad_token_id=0,
    )
    return LlamaForCausalLM(config).eval()


def llama_generate(jit):
    """Greedy generate() with the default growing cache: prompts of 2-300 tokens, 4-16 new ones."""
    model = jit(tiny_llama())

    def step(i):
        sizes, data = draw(i)
        prompt = torch.randint(3, 256, (1, sizes.randint(2, 300)), generator=data)
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        output = model.generate(prompt, max_new_tokens=sizes.randint(4, 16), **options)
        return output.sequences, torch.stack(output.logits)

    return step


def minilm_sentences(jit):
    """Pretrained sentence embeddings: mostly one query, else 2-6 padded sentences, of 1-60 words."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), jit(AutoModel.from_pretrained(MINILM).eval())
    words = (
        "the a of to how why does is cheap train ticket coffee weather tomorrow in paris refund my order "
        "photosynthesis unbelievably slow laptop battery recipe for bread without yeast and children"
    ).split()

    def step(i):
        sizes, _ = draw(i)
        count = 1 if sizes.random() < 0.6 else sizes.randint(2, 6)
        lengths = [min(60, 1 + int(sizes.lognormvariate(2.2, 0.8))) for _ in range(count)]
        sentences = [" ".join(sizes.choices(words, k=n)) for n in lengths]
        batch = tokenizer(sentences, padding=True, return_tensors="pt")
        with torch.inference_mode():
            hidden, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
            return nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))

    return step


def padded_encoder(jit):
    """nn.TransformerEncoder with a padding mask, on its nested-tensor path: 1-8 rows of 2-64 items."""
    model = jit(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval())

    def step(i):
        sizes, data = draw(i)
        lengths = torch.tensor([sizes.randint(2, 64) for _ in range(sizes.randint(1, 8))])
        padding = torch.arange(int(lengths.max())) >= lengths[:, None]
        with torch.no_grad():
            return model(torch.randn(*padding.shape, 32, generator=data), src_key_padding_mask=padding)

    return step


class MoleculeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 32), nn.Linear(32, 3)
        self.messages = nn.ModuleList(nn.Linear(64, 32) for _ in range(3))
        self.update, self.norm = nn.GRUCell(32, 32), nn.LayerNorm(32)

    def forward(self, atoms, edges):
        h, (source, target) = self.embed(atoms), edges
        degree = h.new_zeros(len(h)).scatter_add_(0, target, h.new_ones(len(target))).clamp(min=1)
        for message in self.messages:
            sent = nn.functional.silu(message(torch.cat([h[source], h[target]], 1)))
            received = torch.zeros_like(h).index_add_(0, target, sent) / degree[:, None]
            h = self.norm(self.update(received, h))
        return self.head(h.mean(0)), h


def molecule_gnn(jit):
    """Three rounds of gated message passing on one graph of 5-80 nodes and 2-4 edges a node."""

    model = jit(MoleculeNet().eval())

    def step(i):
        sizes, data = draw(i)
        n = sizes.randint(5, 80)
        edges = torch.randint(n, (2, sizes.randint(2 * n, 4 * n)), generator=data)
        with torch.no_grad():
            return model(torch.randint(20, (n,), generator=data), edges)

    return step


def detection_postprocess(jit):
    """Fixed input shapes, data-dependent inner ones: threshold 600 anchors, decode the boxes, matrix NMS."""
    anchors = torch.cat([torch.rand(600, 2) * 300, torch.rand(600, 2) * 60 + 10], 1)

    def postprocess(logits, deltas):
        scores, labels = logits.sigmoid().max(1)
        keep = logits.amax(1) > 0
        scores, labels, deltas, priors = scores[keep], labels[keep], deltas[keep], anchors[keep]
        centre = priors[:, :2] + 0.1 * deltas[:, :2] * priors[:, 2:]
        size = priors[:, 2:] * (0.2 * deltas[:, 2:]).exp()
        boxes = torch.cat([centre - size / 2, centre + size / 2], 1).clamp(0, 300)
        low = torch.max(boxes[:, None, :2], boxes[:, :2])
        high = torch.min(boxes[:, None, 2:], boxes[:, 2:])
        overlap, area = (high - low).clamp(min=0).prod(2), size.prod(1)
        rivals = (labels[:, None] == labels) & (scores[:, None] < scores)
        iou = overlap / (area[:, None] + area - overlap) * rivals
        return boxes, scores * (1 - iou).prod(1), labels

    postprocess = jit(postprocess)

    def step(i):
        sizes, data = draw(i)
        logits = torch.randn(600, 5, generator=data) - sizes.uniform(1.3, 3.0)
        with torch.no_grad():
            return postprocess(logits, torch.randn(600, 4, generator=data))

    return step


def batched_server(jit):
    """An MLP behind a server that batches whatever has arrived: 1-64 rows."""
    model = jit(
        nn.Sequential(nn.Linear(40, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 6))
    )
    sizes, data = draw(0)
    batches = [torch.randn(sizes.randint(1, 64), 40, generator=data) for _ in range(997)]

    def step(i):
        with torch.no_grad():
            return model(batches[i % len(batches)])

    return step


def lstm_utterances(jit):
    """Torch's own two-layer LSTM, batch first, over 10-300 frames."""
    model = jit(nn.LSTM(40, 64, 2, batch_first=True).eval())
    sizes, data = draw(0)
    utterances = [torch.randn(1, sizes.randint(10, 300), 40, generator=data) for _ in range(499)]

    def step(i):
        with torch.no_grad():
            return model(utterances[i % len(utterances)])

    return step


JOBS = {
    job.__name__: job
    for job in (
        llama_generate,
        minilm_sentences,
        padded_encoder,
        molecule_gnn,
        detection_postprocess,
        batched_server,
        lstm_utterances,
    )
}
