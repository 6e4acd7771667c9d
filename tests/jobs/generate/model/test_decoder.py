import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._jobs.generate.model._config import decoder_config
from jaxfront._jobs.generate.model._decoder import Decoder
from jaxfront._jobs.generate.model._sampling import Sampling, next_tokens, penalised
from jaxfront._jobs.generate.model._weights import decoder_weights
from tests.tiny_model import CONFIG, random_tensors, reference_logits

pytestmark = pytest.mark.usefixtures("unoptimised")

QWEN2 = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("changes", "biases", "windows"),
    [
        ({"attention_bias": True, "mlp_bias": True, "head_dim": 8}, "q k v o gate up down", (None, None)),
        ({**QWEN2, "tie_word_embeddings": True}, "q k v", (None, 5)),
    ],
)
def test_logits_are_those_of_the_formulas(changes, biases, windows):
    stored = CONFIG | changes
    tensors, config = random_tensors(stored, biases=biases), decoder_config(stored)
    decoder = Decoder(config, decoder_weights(config, tensors, jnp.float32), invariant=False)
    decoder.clear(1, 128)
    tokens = np.random.default_rng(0).integers(259, size=(2, 1, 8), dtype=np.int32)
    positions = np.arange(16, dtype=np.int32).reshape(tokens.shape)
    logits = [decoder.logits(*decoder.feed(*piece, None)) for piece in zip(tokens, positions, strict=True)]
    expected = reference_logits(stored, tensors, tokens.ravel(), windows=windows)
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=1e-4)


EXACT = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "pad", "concatenate", "split", "slice"),
    *("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "select_n"),
    *("optimization_barrier", "stop_gradient", "jaxfront_unsharded"),
    *("convert_element_type", "bitcast_convert_type", "reduce_precision", "round"),
    *("reduce_max", "reduce_min", "top_k"),
}


def arithmetic_outside_loops(jaxpr):
    for equation in jaxpr.eqns:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in EXACT or name == "while":
            continue
        if bodies and name != "reduce":
            yield from (inner for body in bodies for inner in arithmetic_outside_loops(body))
        elif any(jnp.issubdtype(result.aval.dtype, jnp.floating) for result in equation.outvars):
            yield name


@pytest.mark.parametrize("invariant", [True, False])
def test_only_the_invariant_decoder_leaves_xla_nothing_to_reorder_or_contract(invariant):
    """The loops of the invariant ops have one shape. What lies between them is compiled for each batch."""
    stored = CONFIG | {"num_hidden_layers": 1, "attention_bias": True}
    config, tensors = decoder_config(stored), random_tensors(stored, biases="q k v o")
    decoder = Decoder(config, decoder_weights(config, tensors, jnp.float32), invariant=invariant)
    zeros = np.zeros((2, 2), np.int32)

    def forward():
        decoder.clear(2, 128)
        return decoder.logits(*decoder.feed(zeros, zeros, zeros[0]))

    def sample(logits):
        sampling = Sampling(temperature=1.5, top_k=5, top_p=0.9)
        logits = penalised(1.1, decoder.ops, logits, np.ones(logits.shape, bool))
        return next_tokens(sampling, decoder.ops, logits, zeros.astype(np.uint32), zeros[0])

    # Two biases and two residuals.
    assert (list(arithmetic_outside_loops(jax.make_jaxpr(forward)())) == ["add"] * 4) == invariant
    # Two products that are at once made integers, and the sums of two fingerprints, which only find NaNs.
    found = sorted(arithmetic_outside_loops(jax.make_jaxpr(sample)(np.zeros((2, 9), np.float32))))
    assert (found == ["mul", "mul", "reduce", "reduce"]) == invariant


def test_old_and_new_spellings_give_one_model():
    bare = {name: value for name, value in CONFIG.items() if name != "rope_theta"}
    spellings = [
        {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, "head_dim": None},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ]
    assert len({decoder_config(bare | spelling) for spelling in spellings}) == 1
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "max_window_layers": 28}
    assert decoder_config(CONFIG | QWEN2 | kinds) == decoder_config(CONFIG | QWEN2)
    assert decoder_config(CONFIG | QWEN2 | {"use_sliding_window": False}).windows == (None, None)
    assert decoder_config(CONFIG | {"model_type": "mistral"}).windows == (4096, 4096)
    assert decoder_config(CONFIG | {"model_type": "mistral", "sliding_window": None}).windows == (None, None)
    assert decoder_config(CONFIG | {"num_key_value_heads": None}).kv_heads == 4


def test_rope_scaling_slows_the_long_waves():
    def slowdowns(**scaling):
        plain = CONFIG | {"rope_theta": 5e5, "head_dim": 128}
        scaled = decoder_config(plain | {"rope_scaling": scaling})
        return np.divide(decoder_config(plain).frequencies, scaled.frequencies)

    np.testing.assert_allclose(slowdowns(type="linear", factor=4), 4)
    llama3 = slowdowns(rope_type="llama3", **LLAMA3)
    np.testing.assert_allclose(llama3[:29], 1)
    np.testing.assert_allclose(llama3[35:], 8)
    # Pair 32 has a wavelength of 2 pi sqrt(500,000) = 4442.9, so its blend is (8192 / 4442.9 - 1) / 3.
    assert 1 / llama3[32] == pytest.approx(0.28128 + (1 - 0.28128) / 8, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2"'),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, '"yarn"'),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is None"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3}, "original_max_position_embeddings": 7}, "is 7, and"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"hidden_size": None}, "hidden_size is None"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(changes, words):
    with pytest.raises(InputError, match=words):
        decoder_config(CONFIG | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "hold model.layers.1.* and 8 more"),
        ({"mlp_bias": True}, "lack model.layers.0.mlp.gate_proj.bias"),
        ({"intermediate_size": 40}, r"gate_proj.weight has shape \[44, 24\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_weights_of_another_model_are_refused(changes, words):
    with pytest.raises(InputError, match=words):
        decoder_weights(decoder_config(CONFIG | changes), random_tensors(CONFIG), jnp.float32)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_matrix_is_held_once_under_either_name(names):
    stored = CONFIG | {"tie_word_embeddings": True}
    tensors = random_tensors(stored)
    matrix = tensors.pop("model.embed_tokens.weight")
    tensors |= dict.fromkeys([*names, "model.layers.0.self_attn.rotary_emb.inv_freq"], matrix)
    weights = decoder_weights(decoder_config(stored), tensors, jnp.float32)
    assert weights.head["logits"]["kernel"] is weights.embeddings
    np.testing.assert_array_equal(weights.embeddings, matrix)


def test_the_invariant_decoder_keeps_its_window_and_its_taps_name_a_changed_layer(tmp_path):
    stored = CONFIG | {"model_type": "mistral", "sliding_window": 3, "num_hidden_layers": 1}
    config, tensors = decoder_config(stored), random_tensors(stored)
    tokens = np.random.default_rng(0).integers(259, size=(2, 4), dtype=np.int32)
    positions = np.tile(np.arange(4, dtype=np.int32), (2, 1))

    def forward(weights, tokens):
        decoder = Decoder(config, weights, invariant=True)
        decoder.clear(len(tokens), 128)
        return decoder.logits(*decoder.feed(tokens, positions, None))

    tapped = jax.jit(determinism.tap(forward, layers="qkv|down|logits"))
    name = "model.layers.0.mlp.down_proj.weight"
    for path, order, scale in ("a", [0, 1], 1), ("b", [1, 0], 1), ("c", [1, 0], 1.01):
        weights = decoder_weights(config, tensors | {name: tensors[name] * scale}, jnp.float32)
        with determinism.Recorder(tmp_path / path) as log:
            logits, layers = tapped(weights, tokens[order])
            log.record(0, layers, requests=np.repeat(order, 4), positions=positions.ravel())
        if scale == 1:
            expected = [reference_logits(stored, tensors, row, windows=[3]) for row in tokens[order]]
            np.testing.assert_allclose(logits, np.concatenate(expected), atol=1e-4)
    same, changed = (determinism.diff(tmp_path / "a", tmp_path / path) for path in "bc")
    assert (same.identical, same.records, changed.first.tensor) == (True, 24, "down")
