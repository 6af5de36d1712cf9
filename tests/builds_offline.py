"""The C that Triton 3.6 builds for a kernel: while it is compiled, and when it is loaded."""

import json
from unittest import mock

import torch
import triton
from compile_offline import pretend
from triton.backends.nvidia import driver

import heedful
from heedful._runtime import launcher
from heedful._tools.search.compiling import AbsentDriver


class CudaDriver(AbsentDriver):
    pass


def sources_built_by(work):
    built = []

    def build(src, *_, **__):
        built.append(src)
        return mock.Mock()

    with mock.patch.multiple(driver, compile_module_from_src=build, library_dirs=list):
        return work(), built


def compare(backend):
    with heedful.use_backend(backend), launcher.watching(run=False) as launches:
        heedful.attention(*torch.zeros(3, 2, 4, 512, 64, dtype=torch.bfloat16), causal=True)
    ((launch, tensors),) = launches
    binary, early = sources_built_by(lambda: launch.compile(tensors))
    _, late = sources_built_by(lambda: driver.CudaLauncher(binary.src, binary.metadata))
    return {"early": len(early), "same": early == late}


if __name__ == "__main__":
    pretend("sm90")
    triton.runtime.driver.set_active(CudaDriver(triton.runtime.driver.active.target))
    print(json.dumps([compare("hopper"), compare("triton")]))
