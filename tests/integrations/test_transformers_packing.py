"""Packed documents in tiny random models, against "eager" on each document alone."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
from conftest import HAS_GPU, unavailable
from tiny_models import (
    DEVICE,
    GREEDY,
    SIZES,
    assert_close,
    assert_same_generation,
    cache_for,
    compiling,
    decoders,
    pair,
)

from heedful._tools.bench.timing import peak_memory

pytestmark = pytest.mark.usefixtures("transformers")

LENGTHS = [5, 1, 6]
ROW = torch.arange(3, 39, 3, device=DEVICE)[None]
ONES = torch.ones_like(ROW)
CHANGES = {
    "llama": {},
    "gemma2": {},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_bigcode": {},
    "llama4_text": {
        "head_dim": 8,
        "attention_chunk_size": 4,
        "no_rope_layer_interval": 2,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
    },
}
REFUSAL = "heedful cannot keep packed documents apart in "


def models(name, **changes):
    return decoders(name, **CHANGES.get(name, {}) | changes)


def positions_of(lengths):
    return torch.cat([torch.arange(x, device=DEVICE) for x in lengths])[None]


def boundaries_of(lengths):
    cu = torch.tensor([0, *lengths], device=DEVICE).cumsum(0, dtype=torch.int32)
    return {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu.clone()}


def apart(eager, lengths=LENGTHS, tokens=ROW):
    return torch.cat([eager(x, use_cache=False).logits for x in tokens.split(lengths, 1)], 1)


def make_cache(transformers, kind, model):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=20)
    return cache_for(model) if kind == "heedful" else transformers.DynamicCache(config=model.config)


def in_steps(model, cache, positions, sizes, tokens=ROW):
    steps = zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True)
    return torch.cat(
        [model(x, position_ids=at, past_key_values=cache).logits for x, at in steps], 1
    )


POSITIONS = positions_of(LENGTHS)
WAYS = {
    "positions": {"position_ids": POSITIONS, "use_cache": False},
    "empty cache": {"position_ids": POSITIONS},
    "ones": {"position_ids": POSITIONS, "attention_mask": ONES},
    "boundaries": boundaries_of(LENGTHS),
    "both": {"position_ids": POSITIONS, **boundaries_of(LENGTHS)},
}


@pytest.fixture
def unread(monkeypatch):
    """The host learns nothing, as on a GPU wherever it would have to wait."""
    from heedful.integrations.transformers import _packing

    monkeypatch.setattr(_packing, "_is_worth_reading", lambda *_: False)


@pytest.fixture(params=["read", "unread"])
def either(request):
    if request.param == "unread":
        request.getfixturevalue("unread")


@pytest.mark.parametrize("name", CHANGES)
def test_documents_do_not_see_each_other(name, either):
    ours, eager = models(name)
    for way in WAYS.values():
        assert_close(ours(ROW, **way).logits, apart(eager))


def test_a_direct_call_with_arguments_by_position():
    ours, eager = models("llama")
    assert_close(ours.lm_head(ours.model.forward(ROW, ONES, POSITIONS)[0]), apart(eager))


def test_a_model_that_changes_its_attention_later():
    ours, eager = models("gpt_bigcode")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("heedful")
    assert_close(ours(ROW, **WAYS["ones"]).logits, apart(eager))


def test_other_attentions_are_left_alone():
    eager = models("llama")[1]
    assert (eager(ROW, **WAYS["ones"]).logits - apart(eager)).abs().max() > 0.1


@pytest.mark.parametrize("name", ["llama", "llama4_text"])
def test_each_row_has_its_own_documents_and_padding(name, either):
    ours, eager = models(name)
    tokens = ROW.expand(2, -1)
    real = torch.tensor([[0] * 2 + [1] * 10, [1] * 9 + [0] * 3], device=DEVICE).bool()
    positions = torch.zeros_like(tokens)
    positions[real] = positions_of([3, 7, 6, 3])[0]
    found = ours(tokens, attention_mask=real, position_ids=positions).logits[real]
    assert_close(found, apart(eager, [3, 7, 6, 3], tokens[real][None])[0])


@pytest.mark.parametrize("name", ["modernbert", "bert", "roberta"])
def test_encoders(transformers, name, either):
    sizes = SIZES | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 1}
    ours, eager = pair(transformers.AutoModelForMaskedLM, name, **sizes)
    positions = POSITIONS + (name == "roberta")  # it counts on from its padding token
    expected = torch.cat([eager(x).logits for x in ROW.split(LENGTHS, 1)], 1)
    assert_close(ours(ROW, position_ids=positions).logits, expected)
    assert_close(ours(ROW, attention_mask=ONES, position_ids=positions).logits, expected)
    assert_close(ours(ROW, **WAYS["boundaries"]).logits, expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_vision_tower_is_not_cut(transformers, way):
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = SIZES | {"model_type": "llama", "num_key_value_heads": 2}
    ours, eager = pair(
        transformers.AutoModelForImageTextToText, "llava",
        vision_config=vision, text_config=text, image_token_index=63,
    )  # fmt: skip
    pixels = torch.randn(2, 3, 8, 8, device=DEVICE)
    tokens = ROW.clone()
    tokens[:, 1:5] = tokens[:, 7:11] = 63
    first, second, third = tokens.split(LENGTHS, 1)
    parts = eager(first, pixels[:1]), eager(second), eager(third, pixels[1:])
    found = ours(tokens, pixel_values=pixels, **WAYS[way]).logits
    assert_close(found, torch.cat([x.logits for x in parts], 1))


def test_positions_in_time_height_and_width(transformers):
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    ours, eager = pair(
        transformers.AutoModelForImageTextToText, "qwen2_vl",
        text_config=SIZES | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=63, vision_start_token_id=62,
    )  # fmt: skip
    tokens = ROW.clone()
    tokens[:, 6:11] = torch.tensor([62, 63, 63, 63, 63])
    image = {
        "pixel_values": torch.randn(16, 24, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
    }
    kinds = (tokens == 63).int()
    last = eager(tokens[:, 6:], mm_token_type_ids=kinds[:, 6:], use_cache=False, **image).logits
    expected = torch.cat([apart(eager, [5, 1], ROW[:, :6]), last], 1)
    grid = POSITIONS.repeat(3, 1, 1)
    grid[:, 0, 7:] = torch.tensor([[1, 1, 1, 1, 3], [1, 1, 2, 2, 3], [1, 2, 1, 2, 3]])
    with_text = torch.cat([POSITIONS[None], grid])
    for way in ({"position_ids": grid}, {"position_ids": with_text}, WAYS["boundaries"]):
        found = ours(tokens, attention_mask=ONES, mm_token_type_ids=kinds, **image, **way).logits
        assert_close(found, expected)


@pytest.mark.parametrize("kind", ["dynamic", "static", "heedful"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text"])
def test_decoding_splits_where_prefill_does(transformers, name, kind, either):
    ours, eager = models(name)
    for sizes in ([8, 1, 1, 2], [4, 1, 1, 1, 1, 4], [3, 4, 5]):
        cache = make_cache(transformers, kind, ours)
        assert_close(in_steps(ours, cache, POSITIONS, sizes), apart(eager))


@pytest.mark.parametrize("kind", ["dynamic", "heedful"])
def test_decoding_on_each_back_end(transformers, backend, kind):
    if backend.name == "hopper":
        pytest.skip("these models are in float32")
    ours, eager = models("llama", num_hidden_layers=1)
    cache, row = make_cache(transformers, kind, ours), ROW.to(backend.device)
    found = in_steps(ours.to(backend.device), cache, POSITIONS.to(row), [6, 1, 1, 4], row)
    assert_close(found.to(DEVICE), apart(eager))


def test_a_packed_cache_may_be_reordered_and_cropped(transformers):
    ours, eager = models("llama")
    cache, tokens = transformers.DynamicCache(), ROW.expand(2, -1)
    positions = torch.cat([POSITIONS, positions_of([2, 10])])
    ours(tokens, position_ids=positions, past_key_values=cache)
    cache.reorder_cache(torch.tensor([1, 0], device=DEVICE))
    cache.crop(-8)
    found = in_steps(ours, cache, positions.flip(0)[:, 4:], [1, 7], tokens[:, 4:])
    assert_close(found, torch.cat([apart(eager, [2, 10]), apart(eager)])[:, 4:])


@pytest.mark.parametrize("kind", ["dynamic", "static", "heedful"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 4}])
def test_generation_goes_on_with_the_last_document(transformers, kind, options):
    ours, eager = models("gemma2")
    settings = GREEDY | {"max_new_tokens": 3, "disable_compile": True}
    expected = eager.generate(ROW[:, 6:], **settings | options)
    cache = make_cache(transformers, kind, ours)
    found = ours.generate(ROW, **WAYS["ones"], past_key_values=cache, **settings | options)
    found.sequences = found.sequences[:, 6:]
    assert_same_generation(found, expected)


def test_compiled_generation_goes_on_with_the_last_document():
    ours, eager = models("llama", num_hidden_layers=1)
    settings = GREEDY | {"max_new_tokens": 3}
    found = ours.generate(
        ROW, **WAYS["ones"], past_key_values=cache_for(ours),
        compile_config=compiling("aot_eager"), **settings,
    )  # fmt: skip
    assert_close(found.logits, eager.generate(ROW[:, 6:], **settings).logits)


def test_a_compiled_model_reads_the_documents_of_each_call():
    ours, eager = models("gpt_bigcode", num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for lengths in (LENGTHS, [12], [2, 10]):
        found = compiled(ROW, attention_mask=ONES, position_ids=positions_of(lengths)).logits
        assert_close(found, apart(eager, lengths))


def test_documents_outlast_a_break_in_the_graph():
    ours, eager = models("llama", num_hidden_layers=1)
    ours.model.layers[0].register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(ours, backend="eager")
    assert_close(compiled(ROW, **WAYS["ones"]).logits, apart(eager))
    assert_close(ours(ROW).logits, eager(ROW).logits)


def test_a_compiled_step_splits_where_prefill_does():
    ours, eager = models("llama", num_hidden_layers=1)
    cache, step = cache_for(ours), torch.compile(ours, fullgraph=True, backend="aot_eager")
    parts = [in_steps(ours, cache, POSITIONS[:, :4], 4, ROW[:, :4])]
    parts += [in_steps(step, cache, POSITIONS[:, 4:9], 1, ROW[:, 4:9])]
    parts += [in_steps(ours, cache, POSITIONS[:, 9:], 1, ROW[:, 9:])]
    assert_close(torch.cat(parts, 1), apart(eager))


def test_a_step_in_a_cuda_graph_splits_where_prefill_does():
    if not HAS_GPU:
        unavailable("torch-gpu", "it needs a GPU")
    ours, eager = models("llama")
    cache, graph, expected = cache_for(ours), torch.cuda.CUDAGraph(), apart(eager)
    in_steps(ours, cache, POSITIONS[:, :7], [6, 1], ROW[:, :7])
    token, position = ROW[:, :1].clone(), POSITIONS[:, :1].clone()
    with torch.cuda.graph(graph):
        logits = ours(token, position_ids=position, past_key_values=cache).logits
    for place in range(7, 12):
        token.copy_(ROW[:, place : place + 1])
        position.copy_(POSITIONS[:, place : place + 1])
        graph.replay()
        assert_close(logits[:, 0], expected[:, place])


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
def test_gradients(checkpointing):
    ours, eager = (x.train() for x in models("gpt2"))
    if checkpointing:
        ours.gradient_checkpointing_enable(checkpointing)
    with torch.enable_grad():
        for logits in (ours(ROW, **WAYS["ones"], use_cache=False).logits, apart(eager)):
            logits.square().mean().backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (ours, eager)))


def test_attention_weights_stay_within_documents():
    weights = models("llama")[0](ROW, **WAYS["ones"], output_attentions=True).attentions[0]
    assert not weights[:, :, 6:, :6].any()
    assert_close(weights.sum(3), torch.ones_like(weights[..., 0]))


@pytest.mark.parametrize("way", ["positions", "both"])
def test_a_given_mask_wins(transformers, way):
    ours, eager = models("llama")
    causal = torch.full((1, 1, 12, 12), -torch.inf, device=DEVICE).triu(1)
    made = transformers.masking_utils.create_causal_mask(
        ours.config, ROW[..., None].float(), ONES, None, allow_is_causal_skip=False
    )
    expected = eager(ROW, attention_mask=causal, position_ids=POSITIONS).logits
    for mask in (causal, made):
        assert_close(ours(ROW, attention_mask=mask, **WAYS[way]).logits, expected)


def test_padding_in_the_middle_begins_no_document(either):
    real = torch.tensor([[1, 1, 0, 0] + [1] * 8], device=DEVICE).bool()
    positions = (real.cumsum(1) - 1) * real
    assert_close(*(x(ROW, real, positions).logits[real] for x in models("llama")))


def test_positions_that_repeat_or_skip_begin_no_document(transformers, either):
    positions = torch.tensor([[0, 1, 2, 3, 3, 3, 4, 9, 5, 5, 6, 7]], device=DEVICE)
    for sizes in ([6, 1, 1, 1, 3], [4, 1, 1, 6]):
        found, expected = (
            in_steps(x, transformers.DynamicCache(), positions, sizes) for x in models("llama")
        )
        assert_close(found, expected)


def test_positions_are_read_once_in_each_pass(monkeypatch):
    from heedful.integrations.transformers import _packing

    monkeypatch.setattr(_packing, "_read", reading := mock.Mock(wraps=_packing._read))
    ours, eager = models("gemma2")
    with torch.inference_mode():
        positions = torch.empty_like(ROW)
        for lengths in ([12], LENGTHS, [2, 10], [12]):
            positions.copy_(positions_of(lengths))
            assert_close(ours(ROW, position_ids=positions).logits, apart(eager, lengths))
    ours(ROW)
    ours.generate(ROW, max_new_tokens=3)
    assert reading.call_count == 4


def test_boundaries_and_decoding_steps_do_not_wait_for_the_device():
    if not HAS_GPU:
        unavailable("torch-gpu", "it needs a GPU")
    ours = models("llama")[0]

    def waits(prefill, step):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ours(ROW[:, :1], past_key_values=ours(ROW, **prefill).past_key_values, **step)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(x.message) for x in caught)

    packed = WAYS["both"], {"position_ids": POSITIONS[:, 1:2]}
    waits(*packed), waits({}, {})  # first calls make their plans
    assert waits(*packed) <= waits({}, {})


@pytest.mark.parametrize("way", ["positions", "boundaries"])
def test_packing_takes_no_quadratic_memory(way):
    length = 6000
    model = models("gpt_bigcode", num_hidden_layers=1, hidden_size=8, n_positions=length)[0]
    positions = positions_of([length // 2] * 2)
    told = {"position_ids": positions} if way == "positions" else boundaries_of([length // 2] * 2)
    peak = peak_memory(
        lambda: model.transformer(positions % 60, use_cache=False, **told), torch.device(DEVICE)
    )
    assert peak < length**2 / 4


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("lfm2", {"full_attn_idxs": [1]}, "the convolution in Lfm2ShortConv"),
        ("minimax", {"num_local_experts": 2}, "layers of type linear_attention carry state"),
        ("bloom", {}, "it takes no position_ids"),
        ("openai-gpt", {}, "the boundaries cannot reach its attention"),
        ("llama4_text", {"floor_scale": 8}, "beyond 7 tokens it scales queries"),
    ],
)
@pytest.mark.filterwarnings("ignore:models of .* compute attention themselves")
def test_models_that_would_leak_are_refused(name, changes, cause):
    ours, eager = models(name, **changes)
    for way in ("ones", "boundaries"):
        with pytest.raises(ValueError, match=f"{REFUSAL}.*{cause}"):
            ours(ROW, **WAYS[way])
    whole = {"position_ids": positions_of([12]), "use_cache": False}
    assert_close(ours(ROW, **whole).logits, eager(ROW, **whole).logits)


@pytest.mark.parametrize(
    ("name", "cause"), [("mobilebert", "neighbours"), ("nystromformer", "the convolution in")]
)
def test_encoders_that_would_leak_are_refused(transformers, name, cause):
    ours = pair(transformers.AutoModel, name, **SIZES)[0]
    with pytest.raises(ValueError, match=f"{REFUSAL}.*{cause}"):
        ours(ROW, **WAYS["ones"])


def test_a_refusal_leaves_the_cache_as_it_was(transformers):
    ours = models("lfm2", full_attn_idxs=[1])[0]
    cache = transformers.DynamicCache(config=ours.config)
    with pytest.raises(ValueError, match=REFUSAL):
        ours(ROW, **WAYS["ones"], past_key_values=cache)
    assert cache.get_seq_length() == 0


def test_compiled_code_gives_nan_in_the_rows_that_would_leak():
    ours, eager = models("lfm2", full_attn_idxs=[1])
    positions = torch.cat([POSITIONS, positions_of([12])])
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    output = compiled(ROW.repeat(2, 1), position_ids=positions, use_cache=False)
    assert output.logits[0].isnan().all()
    assert_close(output.logits[1:], apart(eager, [12]))


def test_a_model_that_drops_its_masks_is_refused(monkeypatch):
    ours = models("llama")[0]
    monkeypatch.setattr(f"{type(ours).__module__}.create_causal_mask", lambda **_: None)
    with pytest.raises(ValueError, match="the boundaries cannot reach its attention"):
        ours(ROW, **WAYS["ones"])


def test_a_packed_cache_needs_positions_that_count(transformers):
    ours, eager = models("llama")
    cache = cache_for(ours)
    ours(ROW, **WAYS["ones"], past_key_values=cache)
    with pytest.raises(ValueError, match="no position_ids say which one goes on"):
        ours(ROW[:, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="no position_ids say which one goes on"):
        ours.generate(ROW.repeat(1, 2), past_key_values=cache, max_new_tokens=1)
    with pytest.raises(ValueError, match="cu_seq_lens_q: expected an empty cache, found 12"):
        ours(ROW, **WAYS["both"], past_key_values=cache)
    cache.reset()
    ours(ROW[:, :9], past_key_values=cache)
    assert_close(ours(ROW[:, 9:], past_key_values=cache).logits, eager(ROW).logits[:, 9:])

    cache.reset()
    ours(ROW, position_ids=POSITIONS * 2, past_key_values=cache)
    with pytest.raises(ValueError, match="do not count each document's tokens from 0"):
        ours(ROW[:, :1], position_ids=POSITIONS[:, 1:2], past_key_values=cache)


@pytest.mark.parametrize(
    ("of_queries", "of_keys"),
    [([0, 7, 5, 12], [0, 7, 5, 12]), ([0, 5, 13], [0, 5, 13]), ([0, 5, 12], [0, 6, 12])],
)
def test_faulty_boundaries_are_refused_or_give_nan(of_queries, of_keys):
    ours = models("llama")[0]
    cu = torch.tensor([of_queries, of_keys], device=DEVICE)
    refused = pytest.raises(ValueError, match=r"cu_seq_lens_.: expected .*boundaries")
    with contextlib.nullcontext() if HAS_GPU else refused:
        assert ours(ROW, cu_seq_lens_q=cu[0], cu_seq_lens_k=cu[1]).logits.isnan().all()


def test_a_layer_may_bring_boundaries_of_its_own(transformers):
    attend, q = (
        transformers.AttentionInterface()["heedful"],
        torch.randn(1, 2, 12, 8, device=DEVICE),
    )
    found = attend(torch.nn.Identity(), q, q, q, None, is_causal=False, **boundaries_of(LENGTHS))[0]
    parts = [torch.nn.functional.scaled_dot_product_attention(x, x, x) for x in q.split(LENGTHS, 2)]
    assert_close(found.transpose(1, 2), torch.cat(parts, 2))
