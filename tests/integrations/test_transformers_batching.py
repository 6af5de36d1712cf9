"""`generate_batch` on tiny random models, against `generate` under "eager" on each prompt alone."""

import random

import pytest
import torch
from conftest import HAS_GPU
from tiny_models import DEVICE, LATENT, decoders, generate

import heedful

pytestmark = pytest.mark.usefixtures("transformers")
NEW = 6


@pytest.fixture
def batching():
    from heedful.integrations.transformers import _batching

    return _batching


def prompts_of(*lengths):
    pick = random.Random(0)
    return [[pick.randrange(1, 64) for _ in range(x)] for x in lengths]


def batched(transformers, model, prompts, **settings):
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    page = {"page_size" if "page_size" in fields else "block_size": 4}
    settings = {"num_blocks": 64, "max_batch_tokens": 16} | page | settings
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=NEW, do_sample=False, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
    )
    assert [x.error for x in results.values()] == [None] * len(prompts)
    found = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    return [found[tuple(x)] for x in prompts]


def alone(model, prompts):
    rows = (torch.tensor([x], device=DEVICE) for x in prompts)
    return [generate(model, x, NEW).sequences[0, -NEW:].tolist() for x in rows]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_requests_of_mixed_length_get_the_tokens_of_generate(
    transformers, batching, name, monkeypatch
):
    ours, eager = decoders(name)
    prompts, steps = prompts_of(3, 21, 1, 9, 14, 2), []
    prompts.append([*prompts[1][:12], 7])  # it can share pages
    attend = batching._attend_to_pages
    monkeypatch.setattr(batching, "_attend_to_pages", lambda *x: steps.append(1) or attend(*x))
    assert batched(transformers, ours, prompts) == alone(eager, prompts)
    assert bool(steps) == (name == "llama")  # transformers has no page tables for sliding layers
    assert ours.config._attn_implementation == "heedful"


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_busy_gpu_does_not_clear_the_first_batch(transformers, monkeypatch):
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

    reset, resets = ContinuousBatchProcessor.reset, []

    def late(self):
        """As beside another process: every kernel waits, but copies do not."""
        torch.cuda._sleep(10**9)
        resets.append(reset(self))
        self.inputs_and_outputs.compute_stream.wait_stream(torch.cuda.current_stream())

    monkeypatch.setattr(ContinuousBatchProcessor, "reset", late)
    ours, eager = decoders("llama")
    prompts = prompts_of(3, 21, 9)
    assert batched(transformers, ours, prompts) == alone(eager, prompts)
    assert resets


def test_steps_that_are_padded_as_for_cuda_graphs(transformers, monkeypatch):
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    start = ModelRunner.__init__

    def padding(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.pad_inputs = True

    monkeypatch.setattr(ModelRunner, "__init__", padding)
    prompts = prompts_of(3, 21, 1, 9, 14)
    for name in ("llama", "gemma2"):
        ours, eager = decoders(name)
        sizes = {"q_padding_interval_size": 8, "kv_padding_interval_size": 16}
        assert batched(transformers, ours, prompts, **sizes) == alone(eager, prompts)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_kernels_serve_it(transformers, batching, backend, monkeypatch):
    # Requests are served in another thread, which `use_backend` does not reach.
    attend = batching.attend_to_requests

    def forced(*arguments):
        with heedful.use_backend("triton"):
            return attend(*arguments)

    monkeypatch.setattr("heedful.integrations.transformers._attention.attend_to_requests", forced)
    ours, eager = decoders("llama", num_hidden_layers=1, head_dim=16)
    prompts = prompts_of(19, 2)
    assert batched(transformers, ours, prompts) == alone(eager, prompts)


def test_latent_attention(transformers, batching):
    if batching._HAS_PAGED_NAMES:
        pytest.skip("this version of transformers pages no latent vectors")
    ours, eager = decoders("deepseek_v3", **LATENT)
    prompts = prompts_of(3, 21, 9)
    assert batched(transformers, ours, prompts) == alone(eager, prompts)
