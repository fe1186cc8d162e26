"""Models from third-party libraries, set up as their users would. Needs the `libraries` extra.

Each gives a module, and a function `drive(call)` that makes one round of calls and returns their tensors.
"""

import torch

QUERIES = [
    "what is a trace",
    "cheap flights to Lisbon in May",
    "weather",
    "how do I sort a list of tuples by the second item",
    "best pizza near me",
    "symptoms of the common cold",
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODED_TOKENS = 16


def _policy(deterministic):
    import gymnasium
    from stable_baselines3.common.policies import ActorCriticPolicy

    observations, actions = gymnasium.spaces.Box(-1, 1, (17,)), gymnasium.spaces.Box(-1, 1, (6,))
    policy = ActorCriticPolicy(observations, actions, lr_schedule=lambda _: 3e-4).eval()
    batches = torch.randn(8, 1, 17).unbind()
    return policy, lambda call: [call(batch, deterministic=deterministic) for batch in batches]


def policy_deterministic():
    return _policy(deterministic=True)


def policy_sampling():
    return _policy(deterministic=False)


def _minilm(**padding):
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM).eval()
    batches = [tokenizer(query, return_tensors="pt", **padding) for query in QUERIES]
    return model, lambda call: [call(**batch).last_hidden_state for batch in batches]


def minilm():
    return _minilm()


def minilm_padded():
    return _minilm(padding="max_length", max_length=16)


def llama_static_cache():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model, cache = LlamaForCausalLM(config).eval(), StaticCache(config=config, max_cache_len=64)
    tokens = torch.randint(config.vocab_size, (DECODED_TOKENS, 1, 1)).unbind()
    model(input_ids=tokens[0], past_key_values=cache)  # allocates the cache

    def drive(call):
        cache.reset()
        return [call(input_ids=token, past_key_values=cache).logits for token in tokens]

    return model, drive


def gpt2_dynamic_cache():
    """One long generation, which goes on from round to round, so no two calls have the same shapes."""
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=512, n_positions=4096, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model, caches = GPT2LMHeadModel(config).eval(), {}
    tokens = torch.randint(config.vocab_size, (DECODED_TOKENS, 1, 1)).unbind()

    def drive(call):
        cache = caches.setdefault(call, DynamicCache(config=config))
        return [call(input_ids=token, past_key_values=cache).logits for token in tokens]

    return model, drive


SETTLING = [policy_deterministic, policy_sampling, minilm, minilm_padded, llama_static_cache]
