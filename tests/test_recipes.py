"""The recipes for libraries hit, equal eager and leave saving intact. Needs the `libraries` extra."""

import copy
import pickle
import runpy
import types
import zipfile

import numpy as np
import pytest
import torch
from checks import assert_same, entries
from test_docs import ROOT, samples, skip_without_imports

import jitspec

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPT = samples(ROOT / "docs" / "recipes.md")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the road goes good not so plot".split()
TEXTS = ["good", "not so good", "the plot goes", "the road goes so so"] * 2


def save_tiny_models():
    """In the current folder, under the page's names. A folder goes before the hub's model of that name."""
    import transformers as hf

    tokenizer = hf.BertTokenizer(
        vocab={word: index for index, word in enumerate(WORDS)},
        model_input_names=["input_ids", "attention_mask"],
    )
    shared = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    gpt = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **shared)
    t5 = hf.T5Config(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0, **shared
    )
    bert = hf.BertConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, **shared
    )
    models = {
        "distilbert/distilgpt2": hf.GPT2LMHeadModel(gpt),
        "google-t5/t5-small": hf.T5ForConditionalGeneration(t5),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": hf.BertForSequenceClassification(bert),
        "sentence-transformers/all-MiniLM-L6-v2": hf.BertModel(bert),
    }
    for name, model in models.items():
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page's variables, once it has run."""
    skip_without_imports(SCRIPT)
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "recipes_md.py").write_text(SCRIPT, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(ROOT / "examples")
        torch.manual_seed(0)
        save_tiny_models()
        yield types.SimpleNamespace(**runpy.run_path("recipes_md.py"))


def with_and_without(target, work):
    """The results of `work` once it has warmed up, and in eager."""
    work()
    before = jitspec.stats(target)
    got = work()
    after = jitspec.stats(target)
    assert after.hits > before.hits and after.fallbacks == before.fallbacks, str(jitspec.explain(target))
    assert any(entry.native for entry in entries(target))
    with jitspec.disable():
        return got, work()


def test_generate(page):
    prompt = page.tokenizer("the road goes", return_tensors="pt")
    assert_same(*with_and_without(page.gpt, lambda: page.gpt.generate(**prompt, max_new_tokens=8)))


def test_each_sample_of_the_readme_runs_as_native_code(tmp_path, monkeypatch):
    hf = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    config = hf.GPT2Config(vocab_size=3000, n_embd=16, n_layer=1, n_head=2, eos_token_id=None)
    hf.GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
    (tmp_path / "readme_md.py").write_text(samples(ROOT / "README.md"), encoding="utf-8")
    readme = runpy.run_path("readme_md.py")
    for name in ("cell", "gpt", "train_step"):
        stats = jitspec.stats(readme[name])
        assert stats.hits > 5 * stats.misses and not stats.fallbacks, name
        assert any(entry.native for entry in entries(readme[name]))


def test_generate_with_an_encoder(page):
    def translate():
        return page.t5.generate(**page.prompt, max_new_tokens=8, num_beams=2)

    assert_same(*with_and_without(page.t5, translate))
    assert jitspec.stats(page.t5.encoder).hits
    page.t5.save_pretrained("copy")
    assert_same(page.AutoModelForSeq2SeqLM.from_pretrained("copy").state_dict(), page.t5.state_dict())


def test_pipeline(page):
    def scores(classify=page.classify):
        return [result["score"] for result in classify(TEXTS)]

    got, expected = with_and_without(page.classify.model, scores)
    assert got == pytest.approx(expected)
    assert scores(copy.deepcopy(page.classify))[:1] == pytest.approx(expected[:1])


def test_sentence_transformers(page):
    got, expected = with_and_without(page.embedder, lambda: page.embedder.encode(TEXTS, batch_size=1))
    assert_same(got, expected)
    page.embedder.save("embedder")
    for twin in page.SentenceTransformer("embedder"), pickle.loads(pickle.dumps(page.embedder)):
        assert_same(twin.encode(TEXTS[:1]), expected[:1])


def assert_learn_alike(classes, timesteps, *args, **options):
    """Both end with the same weights, and log the same figures."""
    stock, jitted = (cls("MlpPolicy", *args, seed=0, **options).learn(timesteps) for cls in classes)
    assert_same(jitted.policy.state_dict(), stock.policy.state_dict(), rtol=1e-3, atol=1e-5)
    assert jitted.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-5)
    assert jitted.logger.name_to_value["train/n_updates"] > 0


def assert_saves_without_jitspec(model, stock, name):
    with zipfile.ZipFile(f"{name}.zip") as archive:
        assert b"jit" not in archive.read("data").lower()
    observation = np.zeros(model.observation_space.shape, np.float32)
    got, expected = with_and_without(
        model.policy, lambda: [model.predict(observation, deterministic=True)[0]]
    )
    assert_same(got, expected)
    assert_same([stock.load(name).predict(observation, deterministic=True)[0]], expected)


def test_sac(page):
    hits, _, fallbacks, *_ = jitspec.stats(page.JittedSAC.train)
    assert hits >= 6 and not fallbacks and entries(page.JittedSAC.train)[-1].native
    assert_saves_without_jitspec(page.sac, page.SAC, "pendulum")
    assert_learn_alike((page.SAC, page.JittedSAC), 105, "Pendulum-v1")


@pytest.mark.parametrize(
    "environment, options",
    [("CartPole-v1", {}), ("Pendulum-v1", {"clip_range_vf": 0.1, "target_kl": 1e-4, "ent_coef": 0.1})],
)
def test_ppo(page, environment, options):
    from stable_baselines3 import PPO

    jitspec.clear(page.JittedPPO.update)
    assert_learn_alike((PPO, page.JittedPPO), 256, environment, n_steps=128, **options)
    assert any(entry.native for entry in entries(page.JittedPPO.update))
    assert jitspec.stats(page.ppo.policy)[:3] == (127, 1, 0)
    assert_same(PPO.load("cartpole").policy.state_dict(), page.ppo.policy.state_dict())


def test_lightning(page):
    def fit():
        torch.manual_seed(0)
        model = page.Regressor()
        trainer = page.lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
        trainer.fit(model, page.DataLoader(page.data, batch_size=16))
        return model.state_dict(), trainer.callback_metrics["loss"]

    assert_same(*with_and_without(page.Regressor.training_step, fit))
    restored = page.Regressor.load_from_checkpoint(page.trainer.checkpoint_callback.best_model_path)
    assert_same(restored.state_dict(), copy.deepcopy(page.regressor).state_dict())
