"""Call `generate` on an unmodified transformers model, with prompts of any length and the default cache.

    python examples/generate.py                          # a small Llama with random weights
    python examples/generate.py distilbert/distilgpt2    # a pretrained model, by its name or folder

Needs `pip install transformers`.
"""

import argparse
import random
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import jitspec

PROMPTS, NEW_TOKENS = 20, 12


def load(name):
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    return AutoModelForCausalLM.from_config(config).eval()


def generate(model, prompts):
    """The tokens for each prompt, and the median ms that a prompt took."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    outputs, times = [], []
    for prompt in prompts:
        start = time.perf_counter()
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        times.append(time.perf_counter() - start)
        outputs.append(output.tolist())
    return outputs, 1e3 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", help="default: a small Llama with random weights")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = load(parser.parse_args().model)
    lengths = random.Random(0).sample(range(2, 100), PROMPTS)
    prompts = [torch.randint(model.config.vocab_size, (1, length)) for length in lengths]

    expected, eager = generate(model, prompts)
    model = jitspec.jit(model)
    outputs, jitted = generate(model, prompts)
    assert outputs == expected, "greedy decoding should give the same tokens"
    print(f"{PROMPTS} prompts of {min(lengths)} to {max(lengths)} tokens gave the same tokens as in eager")
    print(f"{NEW_TOKENS} new tokens: {eager:.1f} ms eager, {jitted:.1f} ms jitted")
    print(jitspec.stats(model))


if __name__ == "__main__":
    main()
