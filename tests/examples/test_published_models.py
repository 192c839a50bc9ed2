"""The examples with their published weights, against `transformers`: `make test-examples`."""

import functools
import importlib
import os

import jax
import numpy as np
import pytest
from support import emulate, references_for_kernels, run

import ck_jax as ck

pytestmark = pytest.mark.hub

PROMPT = "Alan Turing thought that computers would one day"


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        unavailable(f"needs {error.name}: run `make test-examples`")


def pretrained(kind, name):
    need("torch")
    try:
        return getattr(need("transformers"), kind).from_pretrained(name)
    except OSError as error:
        unavailable(f"needs {name} from the Hugging Face hub: {error}")


@pytest.fixture(autouse=True)
def native_backend():
    """What a user gets by default. Whole models are too large to emulate."""
    with ck.backend("auto"), jax.default_matmul_precision("highest"):
        yield


def assert_same_logits(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("weights", "error"), [("float32", 0), ("int8", 0.03), ("int4", 0.12)])
def test_gpt2_has_the_logits_and_the_text_of_transformers(weights, error, capsys):
    gpt2, torch = need("examples.gpt2"), need("torch")
    theirs, tokenizer = (pretrained(k, gpt2.MODEL) for k in ("GPT2LMHeadModel", "AutoTokenizer"))
    config, params = gpt2.load(weights=weights)

    # They get our quantized weights, which must be near the published ones.
    quantized = {name: w for name, w in params.items() if isinstance(w, ck.Quantized)}
    assert len(quantized) == (4 * config["n_layer"] + 1 if error else 0)
    for name, w in quantized.items():
        assert w.values.dtype == ("int8" if name == "wte.weight" else weights)
        parameter = theirs.transformer.get_parameter(name)
        rounded = torch.tensor(np.asarray(w.dequantize()))
        assert (rounded - parameter).norm() < error * parameter.norm()
        parameter.data = rounded

    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    cache = gpt2.empty_cache(config, tokens.shape[1])
    logits, _ = run(functools.partial(gpt2.forward, config), params, tokens[0].numpy(), cache)
    assert_same_logits(logits, theirs(tokens).logits[0])

    gpt2.main([PROMPT, "--tokens", "12", "--weights", weights])
    expected = theirs.generate(tokens, max_new_tokens=12, do_sample=False)
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"


PARAGRAPH = (
    "The river rises in the hills to the north of the town, and flows for about forty miles before "
    "it reaches the sea. In the eighteenth century it was used to carry coal and timber, and a "
    "number of mills were built along its banks. Most of them closed after the railway arrived. "
    "Today the valley is popular with walkers, and the old harbour has been turned into a museum. "
    "The local council has said that it hopes to build a new bridge next year, but many people who "
    "live in the area are worried about the cost, and think that the money should go to schools."
)


@pytest.mark.parametrize(("weights", "loss"), [("int8", 0.03), ("int4", 0.1)])
def test_quantized_gpt2_loses_little_in_perplexity_and_makes_no_weight(weights, loss):
    gpt2, torch = need("examples.gpt2"), need("torch")
    theirs, tokenizer = (pretrained(k, gpt2.MODEL) for k in ("GPT2LMHeadModel", "AutoTokenizer"))
    tokens = tokenizer(PARAGRAPH, return_tensors="pt").input_ids
    with torch.no_grad():
        entropy = torch.nn.functional.cross_entropy(theirs(tokens).logits[0, :-1], tokens[0, 1:])

    config, params = gpt2.load(weights=weights)
    forward, tokens = functools.partial(gpt2.forward, config), tokens[0].numpy()
    cache = gpt2.empty_cache(config, len(tokens))
    logits, _ = jax.jit(forward)(params, tokens, cache)
    chosen = jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
    assert abs(np.exp(-chosen.mean()) / entropy.exp().item() - 1) < loss

    decoding = ck.explain(forward, params, tokens[:1], cache)
    assert not [text for text in decoding.fallbacks if "dequantized" in text]
    assert sum(row.count for row in decoding.rows if row.op == "gemm" and not row.reason) >= 25


@pytest.mark.parametrize(("prompt", "count"), [([], 1), ([1] * 6, 3), ([1], -1)])
def test_gpt2_refuses_what_its_context_cannot_hold(prompt, count):
    with pytest.raises(ValueError, match="holds 8 in all"):
        need("examples.gpt2").generate({"n_positions": 8}, {}, prompt, count)


def blotches():
    coarse = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    return need("PIL.Image").fromarray(coarse).resize((320, 240))


def test_vit_has_the_logits_and_the_label_of_transformers(tmp_path, capsys):
    vit = need("examples.vit")
    theirs = pretrained("ViTForImageClassification", vit.MODEL)
    processor = pretrained("ViTImageProcessorPil", vit.MODEL)
    image = blotches()
    expected = theirs(**processor(image, return_tensors="pt")).logits

    config, params = vit.load()
    forward = functools.partial(vit.forward, config)
    pixels = vit.preprocess(config, image)[None]
    assert_same_logits(run(forward, params, pixels), expected)

    image.save(tmp_path / "image.png")
    vit.main([str(tmp_path / "image.png")])
    likeliest = capsys.readouterr().out.splitlines()[0]
    assert likeliest.endswith(theirs.config.id2label[int(expected.argmax())])


def test_resnet_has_the_logits_and_the_label_of_transformers(tmp_path, capsys):
    resnet = need("examples.resnet")
    theirs = pretrained("ResNetForImageClassification", resnet.MODEL)
    processor = pretrained("ConvNextImageProcessorPil", resnet.MODEL)
    image = blotches()
    expected = theirs(**processor(image, return_tensors="pt")).logits

    config, params = resnet.load()
    forward = functools.partial(resnet.forward, config["depths"])
    pixels = resnet.preprocess(image)[None]
    assert_same_logits(jax.jit(forward)(params, pixels), expected)

    # On a CPU `auto` leaves every convolution to XLA, so the rewrite is checked on its own.
    params = jax.device_get(params)
    with emulate("gfx942"), references_for_kernels():
        traced = jax.jit(lambda *args: forward(*args)).trace(params, pixels)
        assert "conv_general_dilated" not in str(traced.jaxpr)
        assert_same_logits(traced.lower().compile()(params, pixels), expected)

    image.save(tmp_path / "image.png")
    resnet.main([str(tmp_path / "image.png")])
    likeliest = capsys.readouterr().out.splitlines()[0]
    assert likeliest.endswith(theirs.config.id2label[int(expected.argmax())])
