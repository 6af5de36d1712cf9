"""The built-in cases."""

from dataclasses import replace

from heedful._tools.bench import eight_bit, functions, latent, serving
from heedful._tools.bench.cases import Case
from heedful._tools.bench.decode import FBGEMM, DecodeCase
from heedful._tools.bench.everyday import EverydayCase
from heedful._tools.bench.everyday_shapes import MODELS, WIDE_MODELS, draw_cases
from heedful._tools.bench.sections import Section, Target, with_passes
from heedful._tools.bench.workloads import Passes

_PREFILL = [
    Case(2, 16, 16, 8192, 128),
    Case(2, 16, 16, 8192, 128, causal=True),
    Case(8, 16, 16, 2048, 128, causal=True),
    Case(16, 16, 16, 1024, 128),
    Case(2, 32, 32, 6144, 64),
    Case(2, 32, 32, 8192, 64, causal=True),
    Case(2, 8, 8, 8192, 256, causal=True),
    Case(1, 32, 8, 8192, 128, causal=True),  # Llama, Voxtral
    Case(1, 32, 8, 512, 128, causal=True),
    Case(1, 24, 24, 4608, 128),  # diffusion
    Case(1, 12, 12, 1500, 64),  # whisper-small
    Case(1, 20, 20, 1500, 64),  # whisper-large-v3-turbo
    Case(16, 20, 20, 1500, 64),
]
_CAUSAL = Case(2, 32, 8, 8192, 128, causal=True)
_MASKS = [
    _CAUSAL,
    replace(_CAUSAL, window=1024),
    replace(_CAUSAL, documents=(300, 2100, 700, 1500, 90, 1902, 1000, 600)),
    replace(_CAUSAL, prefix=512),
]
_DECODE = [
    DecodeCase(1, 32, 8, 4096, 128),
    DecodeCase(1, 32, 8, 32768, 128),
    DecodeCase(16, 32, 8, 4096, 128),
    DecodeCase(64, 32, 8, 8192, 128),
    DecodeCase(32, 8, 1, 8192, 128),
    DecodeCase(128, 8, 1, 8192, 128),
    DecodeCase(512, 8, 1, 8192, 128),
    DecodeCase(1, 20, 20, 1500, 64),  # Whisper's cross-attention
]
_PARTLY_FULL = [
    DecodeCase(1, 32, 8, 256, 128, capacity=32768),
    DecodeCase(16, 32, 8, 256, 128, capacity=32768),
    DecodeCase(64, 32, 8, 512, 128, first_length=32768, page_size=16),
]
_VARIANTS = [*_MASKS, replace(_CAUSAL, alibi=True), replace(_CAUSAL, softcap=50.0)]
_DENSE_MASKS = [replace(case, as_mask=True) for case in _MASKS]
_DENSE_PEERS = ("cudnn", "flash", "fa3", "fa4")
_AHEAD = Target(("fa3", "fa4"), mean=1.05, least=0.98)


def _against_plain(title: str, cases: list[DecodeCase]) -> Section:
    return Section(f"decode, {title}, against our plain case", cases, ("plain",), ("plain",))


def _backward(title: str, cases: list[Case], peers: tuple[str, ...]) -> Section:
    return Section(f"backward, {title}", [replace(case, backward=True) for case in cases], peers)


def _model(name: str, prefill: list[Case], decode: list[DecodeCase]) -> list[Section]:
    peers = ("cudnn", "flash")
    return [Section(f"{name}, prefill", prefill, peers), Section(f"{name}, decode", decode, peers)]


def _whisper(name: str, heads: int) -> list[Section]:
    """The encoder; then the decoder's attention to its 448 tokens, and to the encoder's."""
    prefill = [Case(batch, heads, heads, 1500, 64) for batch in (1, 16)]
    return _model(name, prefill, [DecodeCase(1, heads, heads, x, 64) for x in (448, 1500)])


def _everyday() -> list[Section]:
    sdpa = ("sdpa",)
    on_device = Target(sdpa, mean=1.25, least=0.97)
    tables: list[tuple[str, list[EverydayCase], Passes, list[Target]]] = [
        ("forward", MODELS, "forward", [on_device, Target(sdpa, least=0.95, by_clock=True)]),
        ("both passes", MODELS, "training", [on_device, Target(sdpa, 1.1, 0.75, by_clock=True)]),
        ("head dim 512, forward", WIDE_MODELS, "forward", [Target((), tflops=400, only="Gemma")]),
        ("head dim 512, backward", WIDE_MODELS, "backward", [Target((), tflops=220, only="Gemma")]),
    ]
    return [
        Section(f"everyday, {title}", with_passes(cases, passes), sdpa, targets=targets)
        for title, cases, passes, targets in tables
    ]


def _drawn(title: str, passes: Passes) -> Section:
    cases, target = draw_cases(200, seed=0), Target(("sdpa",), least=0.8, nearly_all=0.97)
    title = f"random everyday calls, {title}"
    return Section(title, with_passes(cases, passes), ("sdpa",), targets=[target], by_kind=True)


# What `make bench` runs. Each kind of call compiles for seconds on a GPU, so there are few.
_QUICK: list[Case | DecodeCase] = [
    Case(2, 16, 16, 1024, 128, causal=True),
    Case(2, 16, 16, 4096, 128, causal=True),
    Case(2, 16, 16, 4096, 128, causal=True, window=1024),
    Case(2, 16, 16, 2048, 128, backward=True),
    DecodeCase(1, 32, 8, 8192, 128),
]
# A run with no name leaves these out.
BY_NAME_ONLY = {
    "quick": [Section("a first look", _QUICK, ("sdpa",))],
    "everyday-random": [_drawn("forward", "forward"), _drawn("both passes", "training")],
}
SUITES = {
    "prefill": [Section("prefill", _PREFILL, _DENSE_PEERS, targets=[_AHEAD])],
    "variants": [
        Section("variants, given as options", _VARIANTS, ("flex",)),
        Section("variants, given as dense boolean masks", _DENSE_MASKS, ("sdpa",)),
    ],
    "backward": [
        replace(_backward("prefill", _PREFILL, _DENSE_PEERS), targets=[_AHEAD]),
        _backward("variants, given as options", _VARIANTS, ("flex",)),
        _backward("variants, given as dense boolean masks", _DENSE_MASKS, ("sdpa",)),
    ],
    "decode": [
        Section("decode", _DECODE, ("cudnn", "flash"), targets=[Target(("cudnn",), 1.1, 0.99)]),
        *(
            Section(
                f"decode, {quant}, against unquantized keys",
                [replace(case, quant=quant) for case in cases],
                ("cudnn",),
            )
            for quant, cases in [
                *((quant, _DECODE) for quant in ("fp8", "int8", "int4")),
                (FBGEMM, _DECODE[4:7]),
            ]
        ),
        _against_plain("paged", [replace(case, page_size=16) for case in _DECODE]),
        _against_plain("speculative", [replace(case, tokens=4) for case in _DECODE]),
        _against_plain("partly full", _PARTLY_FULL),
    ],
    "everyday": _everyday(),
    "serving": serving.SECTIONS,
    "latent": latent.SECTIONS,
    "functions": functions.SECTIONS,
    "eight-bit": eight_bit.SECTIONS,
    "whisper-small": _whisper("whisper-small", 12),
    "whisper-large-v3-turbo": _whisper("whisper-large-v3-turbo", 20),
    "voxtral-mini-3b": _model(
        "Voxtral-Mini-3B",
        [Case(1, 20, 20, 1500, 64), *(Case(1, 32, 8, x, 128, causal=True) for x in (1024, 8192))],
        [DecodeCase(1, 32, 8, x, 128) for x in (1024, 32768)],
    ),
}
