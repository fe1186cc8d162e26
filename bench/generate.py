"""Pretrained models generating with default caches, against eager and the limit from memory bandwidth."""

import argparse
import copy
import importlib.util
import math
import random
import time
from dataclasses import dataclass

import torch
from torch import nn

import jitspec
from bench import targets
from bench.counters import only_hits_since
from bench.report import print_records, progress
from bench.timing import seconds_per_call

WARM_UP_PROMPTS = 6
BANDWIDTH_ROUNDS = 10
SAMPLE_RATE = 16_000
WORDS = (
    "The old station stood at the edge of the town, where the road turned north towards the hills. Every "
    "morning a single train stopped there, and a few people climbed down with their bags and walked to the "
    "market. Nobody remembered who had built it, but the clock above the door still kept good time, and the "
    "children liked to wait under it for the post. In winter the snow closed the road for weeks, and then "
    "the train brought everything: flour, coal, letters and news of the world."
).split()


# Each gives a model, and a function that turns a text into the arguments of `generate`.


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    return AutoModelForCausalLM.from_pretrained(name), lambda text: tokenizer(text, return_tensors="pt")


def t5_small_4_beams():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def arguments(text):
        return {**tokenizer(f"translate English to German: {text}", return_tensors="pt"), "num_beams": 4}

    return AutoModelForSeq2SeqLM.from_pretrained(name), arguments


def whisper_tiny():
    """The text prompts the decoder. The audio is a rising tone, which the processor pads to 30 s."""
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    name = "openai/whisper-tiny"
    processor = AutoProcessor.from_pretrained(name)

    def arguments(text):
        seconds = torch.arange(len(text) * SAMPLE_RATE // 20) / SAMPLE_RATE
        audio = 0.1 * torch.sin(2 * math.pi * (200 + 40 * seconds) * seconds)
        features = processor(audio.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        prompt = processor.get_prompt_ids(text, return_tensors="pt")
        # Otherwise a timestamp in the output would start another pass over the rest of the audio.
        return {**features, "prompt_ids": prompt, "language": "en", "force_unique_generate_call": True}

    return AutoModelForSpeechSeq2Seq.from_pretrained(name), arguments


MODELS = [distilgpt2, t5_small_4_beams, whisper_tiny]


def jitted(model):
    model = jitspec.jit(model)
    if model.config.is_encoder_decoder:  # `generate` calls the encoder directly
        model.base_model.encoder = jitspec.jit(model.base_model.encoder)
    return model


def prompts(count, arguments, most_tokens):
    """The arguments of `count` calls, with prompts of many lengths."""
    draw = random.Random(0)
    for _ in range(count):
        start, length = draw.randrange(20), draw.randint(2, 70)
        tokens = draw.randint(most_tokens // 2, most_tokens)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        yield {**arguments(" ".join(WORDS[start : start + length])), **lengths, "do_sample": False}


@dataclass
class Run:
    output: torch.Tensor
    seconds: float
    token_times: list  # when each token's scores were ready


class TokenClock:
    """A logits processor. For a plain function, transformers would parse a signature on every token."""

    def __init__(self):
        self.times = []

    def __call__(self, tokens, scores):
        self.times.append(time.perf_counter())
        return scores


def generate(model, arguments):
    clock, start = TokenClock(), time.perf_counter()
    output = model.generate(**arguments, logits_processor=[clock])
    return Run(output, time.perf_counter() - start, clock.times)


def whole_rate(runs):
    return sum(len(run.token_times) for run in runs) / sum(run.seconds for run in runs)


def decoding_rate(runs):
    """Tokens per second after the first, which also pays for the prompt and the encoder."""
    tokens = sum(len(run.token_times) - 1 for run in runs)
    return tokens / sum(run.token_times[-1] - run.token_times[0] for run in runs)


def weight_bytes(model, arguments):
    """The weights of the layers that run for the last token. An embedding reads only one row of its own."""
    called = set()
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding)]
    hooks = [layer.register_forward_hook(lambda layer, *_: called.add(layer)) for layer in layers]
    hooks.append(model.register_forward_pre_hook(lambda *_: called.clear()))
    model.generate(**arguments)
    for hook in hooks:
        hook.remove()
    return sum(weight.nbytes for layer in called for weight in layer.parameters(recurse=False))


def bytes_per_second(size):
    """The fastest that any of a few kernels reads a buffer of this size, which the caches may partly hold."""
    matrix, vector = torch.ones(size // 4096, 1024), torch.ones(1024)
    readers = [matrix.sum, matrix.numpy().max, lambda: matrix @ vector, lambda: matrix.view(8, -1).sum(0)]
    return matrix.nbytes / min(seconds_per_call(read) for read in readers for _ in range(BANDWIDTH_ROUNDS))


def measure(build, options):
    model, arguments = build()
    model = model.float().eval()
    fast = jitted(copy.deepcopy(model))
    calls = list(prompts(WARM_UP_PROMPTS + options.prompts, arguments, options.tokens))

    start, runs = jitspec.stats(), []
    for number, call in enumerate(calls):
        if number == WARM_UP_PROMPTS:
            warm = jitspec.stats()
        runs.append((generate(model, call), generate(fast, call)))

    eager, own = zip(*runs[WARM_UP_PROMPTS:], strict=True)
    slowdown = sum(run.seconds for run in own) / sum(run.seconds for run in eager)
    weights = weight_bytes(model, calls[0])
    bandwidth = bytes_per_second(weights)
    return {
        "name": build.__name__,
        "same": all(torch.equal(want.output, got.output) for want, got in runs),
        "hits": only_hits_since(warm),
        "recordings": jitspec.stats().misses - start.misses,
        "warm-up": sum(got.seconds - slowdown * want.seconds for want, got in runs[:WARM_UP_PROMPTS]),
        "eager": whole_rate(eager),
        "jitspec": whole_rate(own),
        "over eager": 1 / slowdown,
        "eager decoding": decoding_rate(eager),
        "decoding": decoding_rate(own),
        "weights": weights / 1e6,
        "bandwidth": bandwidth / 1e9,
        "limit": bandwidth / weights,
        "of limit": decoding_rate(own) * weights / bandwidth,
    }


def print_results(records):
    rates = {"name": "Model", "eager": "eager", "jitspec": "jitspec", "over eager": "Over eager"}
    checks = {
        "same": "Eager's tokens",
        "hits": "Only hits",
        "recordings": "Recordings",
        "warm-up": "Warm-up, s",
    }
    print_records("Tokens per second, whole calls", rates | checks, records)
    rates = {"name": "Model", "eager decoding": "eager", "decoding": "jitspec"}
    limits = {"limit": "Limit", "of limit": "jitspec / limit", "weights": "MB per token", "bandwidth": "GB/s"}
    print_records("Tokens per second, after the first token", rates | limits, records)


def main():
    """Returns whether every model gave eager's tokens, from hits alone after the warm-up."""
    parser = argparse.ArgumentParser(prog="python -m bench generate", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="NAME", help="only models whose name contains NAME")
    add("--prompts", type=int, default=20, metavar="N", help="prompts to time (default: 20)")
    add("--tokens", type=int, default=32, metavar="N", help="the most new tokens for a prompt (default: 32)")
    add("--threads", type=int, default=1, metavar="N", help="default: 1")
    options = parser.parse_args()
    if options.prompts < 1 or options.threads < 1 or options.tokens < 4:
        parser.error("there must be at least 1 prompt, 1 thread and 4 tokens")
    builds = [build for build in MODELS if options.k in build.__name__]
    if not builds:
        parser.error(f"-k matches none of {', '.join(build.__name__ for build in MODELS)}")
    if not importlib.util.find_spec("transformers"):
        parser.error('install the models\' library first: pip install ".[libraries]"')

    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    records = []
    for build in builds:
        progress(f"generate, {build.__name__}")
        records.append(measure(build, options))
    print_results(records)
    targets.print_verdicts(
        targets.Figure(targets.OF_BANDWIDTH, record["name"], record["of limit"], options.threads)
        for record in records
    )
    return all(record["same"] and record["hits"] for record in records)
