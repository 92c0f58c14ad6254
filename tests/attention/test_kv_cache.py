import pytest
import torch

import qtensor
from qtensor import Int8StaticConfig, quantize_
from qtensor.attention.kv_cache import cache_keyword
from tests.attention.helpers import decoder
from tests.tiny_models import gpt2, llama, mlp, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("error:`past_key_values` is deprecated")


def with_cache_scales(model, batches=None):
    quantize_(model, Int8StaticConfig(batches or tokens(), kv_cache=True, skip=["*"]))
    return model


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_scales_cover_what_the_stock_cache_holds_even_with_use_cache_off(implementation):
    model = llama(attn_implementation=implementation)
    model.model.layers[1].self_attn.v_proj.weight.data[16:] *= 100
    ids = torch.cat(tokens())
    cache = model(ids)[cache_keyword(model)]
    with_cache_scales(model, [{"input_ids": batch, "use_cache": False} for batch in tokens()])
    for layer, cached in zip(model.model.layers, cache.layers, strict=True):
        attention = layer.self_attn
        assert attention.query_scale.shape == (6,) and (attention.query_scale > 0).all()
        for scale, states in [(attention.key_scale, cached.keys), (attention.value_scale, cached.values)]:
            used = states.abs().amax(dim=(0, 2)) / (127 * scale)
            assert used.min() > 0.15 and used.max() <= 1


@pytest.mark.parametrize("make", [llama, gpt2, lambda: llama("Mistral", sliding_window=8)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generation_with_the_int8_cache_follows_the_float_cache(make, options):
    model, ids = with_cache_scales(make()), tokens(seed=1)[0]
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    cache = qtensor.Int8KVCache(model)
    ours = model.generate(ids, pad_token_id=0, **{cache_keyword(model): cache}, **options)
    theirs = model.generate(ids, pad_token_id=0, **options)
    assert 0 < relative_error(ours.logits[0], theirs.logits[0]) < 0.05
    assert (ours.sequences == theirs.sequences)[:, -4:].float().mean() >= 0.5
    for mine, stock in zip(cache.layers, theirs[cache_keyword(model)].layers, strict=True):
        assert mine.keys.dtype == mine.values.dtype == torch.int8 and mine.keys.shape == stock.keys.shape


@pytest.mark.parametrize(("kind", "slowest_pair"), [("qwen2", [7, 15]), ("cohere", [14, 15]), ("glm", [6, 7])])
def test_keys_fit_at_positions_far_past_the_calibration(kind, slowest_pair):
    model = decoder(kind, attention_bias=True)
    model.model.layers[0].self_attn.k_proj.bias.data[slowest_pair[0]] = 50
    with_cache_scales(model)
    keys = model(tokens()[0], position_ids=torch.arange(32)[None] * 500)[cache_keyword(model)].layers[0].keys
    used = (keys.abs().amax(dim=(0, 2)) / (127 * model.model.layers[0].self_attn.key_scale))[0, slowest_pair]
    assert 0.5 < used.max() <= 1


def test_a_model_that_knows_only_the_old_name_of_the_argument_uses_the_cache_too():
    class Old(type(llama())):
        def forward(self, input_ids, past_key_values=None, **ignored):
            return self.model(input_ids, **{cache_keyword(self.model): past_key_values})

    model = with_cache_scales(llama())
    model.__class__ = Old
    model(tokens()[0], cache=(cache := qtensor.Int8KVCache(model)))
    assert cache.get_seq_length() == 32 and cache.layers[0].keys.dtype == torch.int8


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_sparse_attention_stays_sparse_during_calibration(implementation):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    sizes |= {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 2, "num_key_value_heads": 4, "head_dim": 8}
    model, seen = decoder("deepseek_v32", attn_implementation=implementation, **sizes), []
    model.lm_head.register_forward_hook(lambda *call: seen.append(call[2]))
    model(ids := tokens()[0])
    qtensor.calibrate(model, Int8StaticConfig([ids], kv_cache=True, skip=["*"]))
    torch.testing.assert_close(seen[-1], seen[0])


def test_a_layer_that_bypasses_the_attention_function_is_named():
    model = llama()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.self_attn never reached"):
        with_cache_scales(model)
    assert not hasattr(model.model.layers[0].self_attn, "key_scale")


def test_a_model_without_attention_or_without_scales_is_refused():
    with pytest.raises(ValueError, match="needs a transformers decoder"):
        with_cache_scales(mlp())
    with pytest.raises(ValueError, match="kv_cache=True"):
        qtensor.Int8KVCache(llama())


def test_an_encoder_decoder_model_is_refused_with_the_reason():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, vocab_size=128, decoder_start_token_id=0)
    model = with_cache_scales(T5ForConditionalGeneration(config), [{"input_ids": x, "labels": x} for x in tokens(1)])
    with pytest.raises(ValueError, match="decoder-only"):
        qtensor.Int8KVCache(model)


EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED |= {
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
    "activation_sparsity_pattern": [0.0] * 4,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mimo_v2_flash", {"head_dim": 24, "v_head_dim": 8} | EXPERTS),
        ("gemma3n_text", SHARED),
    ],
)
def test_hybrid_models_unequal_head_sizes_and_shared_layers_follow_the_float_cache(kind, options):
    model, ids = with_cache_scales(decoder(kind, **options)), tokens()[0]
    cache = {cache_keyword(model): qtensor.Int8KVCache(model)}
    model(ids[:, :-1], **cache)
    assert 0 < relative_error(model(ids[:, -1:], **cache).logits, model(ids).logits[:, -1:]) < 0.05


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (
            "deepseek_v3",
            {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 16},
            r"MLA.*0\.self_attn.*1\.self_attn",
        ),
        ("jetmoe", {"kv_channels": 16, "num_local_experts": 2}, "JetMoeAttention, reshapes its keys and values"),
        (
            "falcon_h1",
            {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
            r"no int8 form.*0\.self_attn.*1\.self_attn",
        ),
    ],
)
def test_layers_that_cache_something_else_are_named(kind, options, message):
    model = with_cache_scales(decoder(kind, **options))
    with pytest.raises(ValueError, match=message):
        model(tokens()[0], **{cache_keyword(model): qtensor.Int8KVCache(model)})
