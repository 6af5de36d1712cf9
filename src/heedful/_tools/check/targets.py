"""The functions that can be checked, as the source text that finds them."""

import textwrap
from dataclasses import dataclass

from heedful._dispatch.choice import BACKENDS
from heedful._tools.bench.contenders import SDPA_BACKENDS

_HEEDFUL = "import heedful\nsdpa = heedful.scaled_dot_product_attention"
_PYTORCH = "sdpa = torch.nn.functional.scaled_dot_product_attention"


@dataclass(frozen=True)
class Target:
    name: str
    imports: str  # they define `sdpa`
    context: str | None = None  # which forces a back end

    @property
    def header(self) -> str:
        return f"import torch\n{self.imports}"

    def forced(self, code: str) -> str:
        return f"with {self.context}:\n{textwrap.indent(code, '    ')}" if self.context else code


def pytorch_context(name: str) -> str:
    backend = SDPA_BACKENDS[name].name
    return f"torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{backend})"


BUILT_IN = {
    target.name: target
    for target in (
        Target("heedful", _HEEDFUL),
        *(Target(f"heedful-{x}", _HEEDFUL, f'heedful.use_backend("{x}")') for x in BACKENDS),
        Target("sdpa", _PYTORCH),
        *(Target(x, _PYTORCH, pytorch_context(x)) for x in SDPA_BACKENDS),
    )
}


def find_target(name: str) -> Target | None:
    if name in BUILT_IN:
        return BUILT_IN[name]
    module, _, function = name.partition(":")
    if not all(x.isidentifier() for x in (*module.split("."), *function.split("."))):
        return None
    owner, _, attribute = function.partition(".")
    imports = f"from {module} import {owner} as sdpa"
    return Target(name, imports + (f"\nsdpa = sdpa.{attribute}" if attribute else ""))
