"""diffusers' own models, built tiny, against their default attention."""

import copy
import importlib
import pickle

import pytest
import torch
from conftest import require_module

import heedful


@pytest.fixture
def zoo():
    require_module("diffusers")
    return importlib.import_module("diffusers_models")


@pytest.fixture
def integration(zoo):
    return importlib.import_module("heedful.integrations.diffusers")


@pytest.mark.parametrize(
    "name", ["unet", "vae", "video_vae", "sd3", "flux", "qwen_image", "wan", "hunyuan_video"]
)
def test_outputs_and_gradients_match_the_default(zoo, name):
    model, inputs = getattr(zoo, name)()
    expected = zoo.differentiate(model, inputs)
    zoo.use(model)
    if model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
    with zoo.without_pytorchs_attention():
        found = zoo.differentiate(model, inputs)
    torch.testing.assert_close(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_padded_prompt_on_each_back_end(zoo, backend):
    model, inputs = zoo.qwen_image()
    expected = model(**inputs)[0]
    model.to(backend.device)
    inputs = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    zoo.use(model)
    is_half = backend.finest == torch.float16
    with zoo.without_pytorchs_attention(), torch.autocast(backend.device, enabled=is_half):
        found = model(**inputs)[0].float().cpu()
    torch.testing.assert_close(found, expected, atol=1e-2 if is_half else 1e-4, rtol=0)


@torch.no_grad()
def test_only_that_model_changes_and_only_until_it_is_restored(zoo, integration):
    model, inputs = zoo.wan()
    other, exact = copy.deepcopy(model), model(**inputs)[0]
    errors = []
    for precision in ("fp8", "int8", None):
        integration.use(model, precision=precision)
        errors.append(float((model(**inputs)[0] - exact).norm() / exact.norm()))
        assert torch.equal(other(**inputs)[0], exact)
    assert 0.04 > errors[0] > errors[1] > 1e-6 > errors[2]
    integration.use(model, precision="fp8")
    integration.restore(model)
    assert torch.equal(model(**inputs)[0], exact)


@torch.no_grad()
def test_options_for_one_layer(zoo):
    model, _ = zoo.vae()
    layer, x = model.decoder.mid_block.attentions[0], torch.randn(1, 16, 3, 3)
    near = (torch.arange(9) - torch.arange(9)[:, None]).abs() <= 2
    expected = layer(x, attention_mask=near[None])
    zoo.use(layer, window=(2, 2))
    torch.testing.assert_close(layer(x), expected)


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(zoo, duplicate):
    model, inputs = zoo.flux()
    zoo.use(model)
    expected, other = model(**inputs)[0], duplicate(model)
    model.transformer_blocks[0].attn.to_v.weight.zero_()
    with zoo.without_pytorchs_attention():
        assert torch.equal(other(**inputs)[0], expected)


@torch.no_grad()
def test_guidance_still_skips_attention(zoo):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    model, inputs = zoo.unet()
    ours, unskipped = copy.deepcopy(model), model(**inputs)[0]
    zoo.use(ours)
    config = LayerSkipConfig([0], "transformer_blocks", False, True, False)
    for x in (model, ours):
        apply_layer_skip(x.mid_block.attentions[0], config)
    torch.testing.assert_close(ours(**inputs)[0], model(**inputs)[0])
    assert not torch.allclose(ours(**inputs)[0], unskipped, atol=1e-4)


@torch.no_grad()
def test_it_compiles_whole(zoo):
    def record(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    (model, inputs), targets = zoo.flux(), []
    expected = model(**inputs)[0]
    zoo.use(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=record)
    torch.testing.assert_close(model(**inputs)[0], expected)
    assert targets.count("heedful.attention.default") == 2


@torch.no_grad()
def test_a_pipeline(zoo):
    import diffusers

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[16], norm_num_groups=4, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def generate():
        return pipeline(1, torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = generate()
    zoo.use(pipeline)
    with zoo.without_pytorchs_attention():
        torch.testing.assert_close(generate(), expected, atol=1e-4, rtol=0)
    with pytest.raises(TypeError, match="expected one model with precision"):
        zoo.use(pipeline, precision="int8")


def test_mistakes(zoo):
    model, inputs = zoo.wan()
    for options, message in [
        ({"precision": "int4"}, "precision: expected"),
        ({"causal": True}, "causal: .* the model sets it"),
        ({"windows": (1, 1)}, "unexpected keyword argument 'windows'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            zoo.use(model, **options)
    with pytest.raises(ValueError, match="found none in Linear"):
        zoo.use(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="expected a module or a pipeline, found str"):
        zoo.use("wan")
    zoo.use(model, precision="int8")
    with pytest.raises(heedful.UnsupportedError, match="precision"):
        model(**inputs)  # with gradients
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    # The failed call left nothing behind, or this one would be refused too.
    assert torch.nn.functional.scaled_dot_product_attention(x, x, x).requires_grad


def test_context_parallelism(zoo, tmp_path):
    configs = [{"ring_degree": 2}, {"ulysses_degree": 2}]
    configs += [{"ring_degree": 2, "ring_anything": True}]
    configs += [{"ulysses_degree": 2, "ulysses_anything": True}]
    torch.multiprocessing.spawn(zoo.run_rank, (2, tmp_path, configs), nprocs=2)
