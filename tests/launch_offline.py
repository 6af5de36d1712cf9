"""What Triton's launcher is handed: by way of its own encoding of descriptors, and of ours.

test_compilation.py runs this once for each Triton release. It prints a JSON record for each call.
"""

import json
from types import SimpleNamespace
from unittest import mock

import torch
from compile_offline import pretend
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia import driver

import heedful
from heedful._runtime import descriptors, entry, launcher
from heedful._tools.search.compiling import AbsentDriver

encodings = []


def encode(*facts):
    encodings.append(facts)
    return facts


def loaded(binary, handed):
    """With Triton's own layers of Python, over a launcher that only notes what it is handed."""
    with mock.patch.object(driver, "compile_module_from_src", create=True) as compile_module:
        compile_module.return_value.launch = AbsentDriver.utils.launch = mock.Mock(
            side_effect=handed
        )
        for name in ("library_dirs", "make_kernel_signature", "annotate_arguments"):
            mock.patch.object(driver, name, create=True).start()
        run = driver.CudaLauncher(binary.src, binary.metadata)
    return SimpleNamespace(run=run, metadata=binary.metadata, function=7, packed_metadata=(4, 1, 0))


def as_addresses(x):
    if isinstance(x, (tuple, list)):
        return list(map(as_addresses, x))
    return x.data_ptr() if torch.is_tensor(x) else x


if __name__ == "__main__":
    pretend("sm90")
    AbsentDriver.utils = SimpleNamespace(
        fill_tma_descriptor=encode, fill_tma_descriptor_tiled=encode
    )
    first, second = torch.zeros(2, 3, 2, 4, 512, 64, dtype=torch.bfloat16)
    with launcher.watching(run=False) as launches:
        heedful.attention(*first, causal=True)
    ((launch, tensors),) = launches
    handed = []
    binary = loaded(launch.compile(tensors), lambda *x: handed.append(x))
    ours = entry.entry_of(binary, tensors, len(launch._descriptors))
    records = []
    for inputs in (first, second, first):
        given = (*inputs, *tensors[3:])
        operands = (*descriptors.described(launch._descriptors, given), *launch._values)
        binary.run(9, 1, 1, 5, binary.function, binary.packed_metadata, None, None, None, *operands)
        encodings.clear()
        ours(9, 5, launch._descriptors, launch._values, *given)
        assert not any(map(torch.is_tensor, tree_leaves(handed[-1])))
        same = as_addresses(handed[-1]) == as_addresses(handed[-2])
        records.append({"same": same, "encodings": len(encodings)})
    print(json.dumps(records))
