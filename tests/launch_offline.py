"""What Triton's launcher is handed: by way of its own encoding of descriptors, and of ours.

test_compilation.py runs this once for each Triton release. It prints a JSON record for each call.
"""

import json
from types import SimpleNamespace

import torch
from compile_offline import pretend
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia import driver

import heedful
from heedful._runtime import descriptors, launcher
from heedful._tools.search.compiling import AbsentDriver

encodings = []


def encode(*facts):
    encodings.append(facts)
    return facts


def handed(entry, arguments):
    leading = getattr(driver, "_BASE_ARGS_FORMAT_LEN", None)  # later releases take one tuple
    found = entry.launch(*[0] * leading, *arguments) if leading else entry.launch(tuple(arguments))
    return as_addresses(found[leading:] if leading else found[0])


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
    binary = launch.compile(tensors)
    signature, metadata = binary.src.signature, binary.metadata
    run = driver.wrap_handle_tensordesc(lambda *x: x, signature, metadata.tensordesc_meta)
    loaded = SimpleNamespace(run=SimpleNamespace(launch=run), metadata=metadata)
    entry, operands = descriptors.launcher_of(loaded, launch._descriptors)
    records = []
    for inputs in (first, second, first):
        given = (*inputs, *tensors[3:])
        described = descriptors.described(launch._descriptors, given)
        theirs = handed(loaded.run, [*described, *launch._values])
        encodings.clear()
        ours = handed(entry, [*operands(given), *launch._values])
        assert not any(map(torch.is_tensor, tree_leaves(operands(given))))
        records.append({"same": ours == theirs, "encodings": len(encodings)})
    print(json.dumps(records))
