"""What programs import from flash-attn 2 beside its attention, and the import itself."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from support import boundaries
from test_compat_flash_attn import rotated

from heedful.compat import flash_attn
from heedful.compat.flash_attn import bert_padding, flash_attn_interface
from heedful.compat.flash_attn.layers import rotary

CU = torch.tensor([0, 4, 13], dtype=torch.int32)


def run(program, *arguments):
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), *arguments], check=True)


def test_install_lets_programs_import_it():
    run("""
        import importlib.metadata, importlib.util
        from heedful.compat import flash_attn as ours
        assert importlib.util.find_spec("flash_attn") is None
        assert ours.install() and ours.install()
        import flash_attn, flash_attn_interface, flash_attn_3.flash_attn_interface
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import _flash_attn_forward
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn.modules.mha import FlashSelfAttention
        from flash_attn.ops.triton.rotary import apply_rotary
        assert flash_attn.flash_attn_func is ours.flash_attn_func
        assert flash_attn_interface.flash_attn_func is not ours.flash_attn_func
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__
        assert importlib.util.find_spec("flash_attn.models") is None
        from heedful.compat.sageattention import install, sageattn
        assert install() and importlib.import_module("sageattention").sageattn is sageattn
    """)


def test_an_installed_flash_attn_wins(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("real = True")
    run(
        """
        import importlib.util, sys
        from heedful.compat import flash_attn as ours
        sys.path.append(sys.argv[1])
        assert not ours.install()
        import flash_attn
        assert flash_attn.real and importlib.util.find_spec("flash_attn.bert_padding") is None
        """,
        str(tmp_path),
    )


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda x: np.array(x)[()]])
def test_numbers_may_be_tensors_or_numpy_s(wrap):
    def call(wrap):
        torch.manual_seed(1)
        return flash_attn.flash_attn_varlen_func(
            *qkv, CU, CU, wrap(9), wrap(9), wrap(0.25), wrap(0.5), wrap(True), wrap((3, -1))
        )

    qkv = torch.randn(3, 13, 2, 16)
    assert torch.equal(call(wrap), call(lambda x: x))
    with pytest.raises(ValueError, match="max_seqlen_q: expected one number"):
        flash_attn.flash_attn_varlen_func(*qkv, CU, CU, CU, 9)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_length_from_item_compiles_whole(gradients):
    def call(qkv, cu):
        longest = cu.diff().max().item()
        return flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cu, longest, causal=True)

    qkv = torch.randn(13, 3, 2, 16, requires_grad=gradients)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for cu in (CU, CU.new_tensor([0, 12, 13])):
        found, expected = compiled(qkv, cu), call(qkv, cu)
        torch.testing.assert_close(found, expected)
        if gradients:
            torch.testing.assert_close(
                *(torch.autograd.grad(x.sum(), qkv) for x in (found, expected))
            )


def test_the_returned_weights_say_what_dropout_dropped(backend):
    qkv = backend.randn(3, 2, 20, 2, 64, dtype=backend.finest).requires_grad_()
    out, _, signed = flash_attn.flash_attn_func(*qkv, 0.3, return_attn_probs=True)
    assert signed.shape == (2, 2, 128, 128)
    kept = signed[:, :, :20, :20] > 0
    assert 0.6 < kept.float().mean() < 0.8
    q, k, v = qkv.double().transpose(2, 3)
    weights = (q @ k.mT / 8).softmax(3)
    found = signed[:, :, :20, :20].abs().double()
    truth = ((weights * kept / 0.7) @ v).transpose(1, 2)
    limits = dict.fromkeys(("atol", "rtol"), 16 * torch.finfo(out.dtype).eps)
    torch.testing.assert_close(found / found.sum(3, keepdim=True), weights, **limits)
    torch.testing.assert_close(out.double(), truth, **limits)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), qkv) for x in (out, truth)), **limits)


def test_the_private_passes_serve_ring_attention():
    """Each block of keys is differentiated alone, with the output and `lse` of all of them."""
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 12, 2, 16, dtype=torch.float64))
    settings = 0.0, 0.3, False, -1, -1, 0.0, None
    out, lse, _, _ = flash_attn_interface._flash_attn_forward(q, k, v, *settings, False)
    d_out, parts = torch.randn_like(out), []
    for block in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True):
        parts.append([torch.empty_like(x) for x in (q, *block)])
        flash_attn_interface._flash_attn_backward(
            d_out, q, *block, out, lse, *parts[-1], *settings, False
        )
    d_q, d_k, d_v = zip(*parts, strict=True)
    expected = torch.autograd.grad(flash_attn.flash_attn_func(q, k, v, 0, 0.3), (q, k, v), d_out)
    torch.testing.assert_close((sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)), expected)


def test_padding_there_and_back():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])
    tokens, indices, cu, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask == 1])
    assert (cu.tolist(), cu.dtype, longest, used.tolist()) == ([0, 3, 5], torch.int32, 3, [3, 2])
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cu, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), cu.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(backend, interleaved):
    x, angles = backend.randn(2, 5, 2, 64).requires_grad_(), backend.tensor(6 * torch.rand(20, 16))
    tables, offsets = (angles.cos(), angles.sin()), backend.tensor([7, 0], torch.int32)
    positions = offsets[:, None] + backend.tensor(range(5))
    found = rotary.apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=offsets)
    torch.testing.assert_close(found, rotated(x, angles, positions, interleaved))
    d_x = torch.autograd.grad(found, x, x)[0]
    torch.testing.assert_close(d_x, rotated(x, -angles, positions, interleaved))
    packed = x.detach().flatten(0, 1).clone()
    rotary.apply_rotary_emb(
        packed, *tables, interleaved, True, offsets, boundaries(backend, [5, 5])
    )
    torch.testing.assert_close(packed, found.flatten(0, 1))
    with pytest.raises(ValueError, match=r"cos: expected \[21 positions"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=16)


def test_rotary_module():
    qkv, module = torch.randn(2, 5, 3, 2, 16), rotary.RotaryEmbedding(8)
    angles = torch.arange(9)[:, None] * 10000 ** -(torch.arange(4) / 4)
    expected = [rotated(x, angles, torch.arange(4, 9)[None], False) for x in qkv.unbind(2)]
    expected = torch.stack([*expected[:2], qkv[:, :, 2]], 2)
    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=4), expected)
    q, kv = module(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=4)
    torch.testing.assert_close((q, kv, qkv), (expected[:, :, 0], expected[:, :, 1:], expected))


def test_attention_modules():
    from heedful.compat.flash_attn.modules.mha import FlashCrossAttention, FlashSelfAttention

    qkv, options = torch.randn(13, 3, 2, 16), {"causal": True, "softmax_scale": 0.3}
    expected = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, CU, 9, **options)
    own, cross = (
        x(attention_dropout=0.5, **options).eval()
        for x in (FlashSelfAttention, FlashCrossAttention)
    )
    assert torch.equal(own(qkv, cu_seqlens=CU, max_seqlen=9), expected)
    assert torch.equal(cross(qkv[:, 0], qkv[:, 1:], None, CU, 9, CU, 9), expected)
    torch.testing.assert_close(own(qkv[None, :4])[0], expected[:4])
    torch.testing.assert_close(cross(qkv[None, :4, 0], qkv[None, :4, 1:])[0], expected[:4])
    assert not torch.equal(own.train()(qkv, cu_seqlens=CU, max_seqlen=9), expected)


@pytest.mark.parametrize("is_leaf", [False, True])
def test_rotary_in_place_compiles_whole(is_leaf):
    def call(x):
        return rotary.apply_rotary_emb_qkv_(x if is_leaf else x * 2, *tables, num_heads_q=2)

    tables, x, results = torch.rand(2, 5, 4).unbind(), torch.randn(2, 5, 4, 16), []
    for function in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        out = function(leaf := x.clone().requires_grad_())
        results.append((out, leaf, torch.autograd.grad(out, leaf, x)))
    torch.testing.assert_close(*results)
