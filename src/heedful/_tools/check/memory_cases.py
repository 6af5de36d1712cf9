"""Cases whose danger lies in where the numbers are: strides, sizes, compilers and streams."""

from heedful._tools.check.case import Case, normal
from heedful._tools.check.value_cases import CAUSAL, MASKED, QKV

_ENDS = "q, k, v, out = (torch.cat([x[:3, :3], x[-3:, -3:]]) for x in (q, k, v, out))"
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)\n"


def _far_apart(what: str, strides: str) -> Case:
    """Only a few rows are touched, so on the CPU the storage takes no memory."""
    inputs = f"""
    far = 2**30 + 64
    storage = torch.empty(2 * far + 1024, dtype=dtype, device=device)
    q, k, v = (storage.as_strided((3, 1, 3, 64), {strides}, 256 * i) for i in range(3))
    mask = storage.as_strided((3, 1, 3, 3), {strides}, 768)
    q, k, v, mask = (x.copy_(randn(*x.shape)) for x in (q, k, v, mask))
    """
    return Case("large", f"{what} past 2^31 elements", inputs, MASKED, gpu_gib=9)


CASES = [
    Case("layouts", "only v is transposed", normal((1, 4, 62, 128)) + (
        "v = v.transpose(1, 2).contiguous().transpose(1, 2)"
    )),
    Case("layouts", "every other channel of v", normal((1, 2, 62, 64), v_dim=128) + (
        "v = v[..., ::2]"
    )),
    Case("layouts", "one projection", "q, k, v = randn(2, 30, 3, 2, 64).permute(2, 0, 3, 1, 4)"),
    Case("layouts", "an odd address", "q, k, v = randn(3 * 2560 + 1)[1:].view(3, 1, 2, 20, 64)"),
    Case("layouts", "expanded keys and values", normal((2, 2, 20, 64), (1, 1, 20, 64)) + (
        "k, v = k.expand_as(q), v.expand_as(q)"
    )),
    Case(
        "layouts", "a bias with rows of 498",
        normal((1, 2, 50, 32), (1, 2, 498, 32)) + "mask = randn(1, 2, 50, 498)", MASKED,
    ),
    Case(
        "layouts", "a bias that starts at column 1",
        normal((1, 2, 50, 32), (1, 2, 498, 32)) + "mask = randn(1, 2, 50, 512)[..., 1:499]", MASKED,
    ),
    Case(
        "neighbours", "head dim 72, cut from NaN",
        """
        wide = torch.full((3, 1, 2, 100, 128), torch.nan, dtype=dtype, device=device)
        q, k, v = wide[..., :72].copy_(randn(3, 1, 2, 100, 72))
        """,
    ),
    Case(
        "neighbours", "a cache with NaN in its unused slots",
        """
        cache = torch.full((2, 2, 2, 128, 64), torch.nan, dtype=dtype, device=device)
        q, (k, v) = randn(2, 2, 1, 64), cache[:, :, :, :45].copy_(randn(2, 2, 2, 45, 64))
        """,
    ),
    Case(
        "neighbours", "the inputs are left as they were",
        normal((1, 2, 24, 64)) + "mask = randn(1, 2, 24, 24)\n"
        "before = [x.clone() for x in (q, k, v, mask)]",
        MASKED, then='assert all(map(torch.equal, (q, k, v, mask), before)), "an input changed"',
    ),
    Case(
        "shapes", "head dim 5 on one shared key",
        normal((1, 2, 1, 5), (1, 1, 1, 5)) + "v.copy_(torch.arange(1, 6))", "enable_gqa=True",
        then='assert torch.equal(out, v.expand_as(out)), "a head is not 1, 2, 3, 4, 5"',
    ),
    Case("shapes", "head dim 192, and 128 for v", normal((1, 1, 130, 192), v_dim=128)),
    Case("shapes", "head dim 256", normal((1, 1, 70, 256)), CAUSAL, leaves=QKV),
    Case(
        "shapes", "three dimensions", normal((2, 20, 64)), CAUSAL,
        then="q, k, v, out = q[None], k[None], v[None], out[None]",
    ),
    Case(
        "shapes", "five dimensions", normal((2, 3, 2, 20, 64)), CAUSAL,
        then="q, k, v, out = (x.flatten(0, 1) for x in (q, k, v, out))",
    ),
    Case("empty inputs", "no tokens", normal((7, 7, 0, 8)), CAUSAL),
    Case("empty inputs", "no keys", normal((2, 2, 3, 8), (2, 2, 0, 8))),
    Case("empty inputs", "no batch items", normal((0, 2, 3, 8))),
    Case("empty inputs", "gradients with no keys", normal((2, 2, 3, 8), (2, 2, 0, 8)), leaves=QKV),
    Case(
        "empty inputs", "gradients with no heads", normal((2, 0, 3, 8)), leaves=QKV, compared=False,
        then='assert dq.shape == dk.shape == dv.shape == q.shape, "a gradient has another shape"',
    ),
    Case(
        "empty inputs", "9 heads on 7", normal((7, 7, 0, 8)), CAUSAL, compared=False,
        then="""
        for length in (0, 2):  # with no tokens, anything but a crash will do
            try:
                sdpa(randn(7, 9, length, 8), *randn(2, 7, 7, length, 8), is_causal=True)
            except Exception:
                continue
            assert length == 0, "it takes 9 query heads on 7 KV heads"
        """,
    ),
    Case(
        "large", "65,536 batch items",
        'q, k, v = randn(3, 65536, 1, 4, 16) if device == "cpu" else randn(3, 65536, 8, 4, 64)',
        then=_ENDS, gpu_gib=2,
    ),
    Case("large", "65,536 heads", normal((1, 65536, 4, 16)), then=_ENDS),
    _far_apart("batch items", "(far, 0, 64, 1)"),
    _far_apart("tokens", "(64, 0, far, 1)"),
    Case(
        "large", "a mask of 66,000 by 66,000",
        normal((1, 1, 66000, 32)) + "tokens = torch.arange(66000, device=device)\n"
        "mask = tokens[:, None] >= tokens",
        MASKED, then="q, out, mask = q[:, :, -64:], out[:, :, -64:], mask[-64:]",
        gpu_gib=6, cpu_gib=80,
    ),
    Case(
        "repeats", "outputs in deterministic mode",
        _DETERMINISTIC + 'q, k, v = randn(3, 1, 1, 100, 72) if device == "cpu" else '
        "randn(3, 1, 16, 512, 72)",
        refusal="deterministic",
        then='assert all(torch.equal(sdpa(q, k, v), out) for _ in range(3)), "the bits vary"',
    ),
    Case(
        "repeats", "gradients in deterministic mode",
        _DETERMINISTIC + 'shape, runs = ((2, 1, 70, 128), 2) if device == "cpu" else '
        "((2, 8, 2048, 128), 20)\nq, k, v = randn(3, *shape)",
        CAUSAL, leaves=QKV, compared=False, refusal="deterministic",
        then="""
        for _ in range(runs - 1):
            again = torch.autograd.grad(sdpa(q, k, v, is_causal=True), (q, k, v), d_out)
            assert all(map(torch.equal, again, (dq, dk, dv))), "the bits vary"
        """,
    ),
    Case(
        "compiled", "v is wider than q",
        normal((1, 2, 40, 64), v_dim=128) + "mask = torch.eye(40, device=device).bool()", MASKED,
        call="""
        sdpa(q, k, v{options})
        torch.compiler.reset()
        out = torch.compile(lambda: sdpa(q, k, v{options}), backend="aot_eager")()
        """,
    ),
    Case(
        "compiled", "dropout with no memory budget",
        normal((1, 2, 64, 64)) + "v.copy_(torch.eye(64))", "dropout_p=0.25",
        leaves=QKV, compared=False,
        call="""
        sdpa(q, k, v{options})
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=0.0):
            out = torch.compile(lambda: sdpa(q, k, v{options}), backend="aot_eager")()
        """,
        then="""
        expected = out.double().mT @ d_out.double()  # with this v, out holds the weights
        assert (dv - expected).norm() < 0.05 * expected.norm(), "backward drops other weights"
        """,
    ),
    Case(
        "streams", "a CUDA graph replays on new inputs", normal((1, 8, 256, 64)), gpus=1,
        call="""
        sdpa(q, k, v)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = sdpa(q, k, v)
        q, k, v = (x.copy_(randn(*x.shape)) for x in (q, k, v))
        graph.replay()
        """,
    ),
    Case(
        "streams", "a side stream", normal((1, 8, 256, 64)), gpus=1,
        call="""
        late = randn(*q.shape)
        sdpa(q, k, v)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on another stream would now read the old q
            out = sdpa(q.copy_(late), k, v)
        """,
    ),
    Case(
        "streams", "tensors on a GPU that is not current",
        normal((1, 8, 256, 64)) + "current = torch.cuda.current_device()\n"
        'q, k, v = (x.to(f"cuda:{int(current == 0)}") for x in (q, k, v))',
        gpus=2, then='assert torch.cuda.current_device() == current, "the current GPU changed"',
    ),
]  # fmt: skip
