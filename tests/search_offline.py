"""The compiling half of a search, for a GPU that is not here. test_compilation.py runs this."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import triton
from compile_offline import pretend
from torch.utils._pytree import tree_leaves

import heedful
from heedful._runtime.launcher import watching
from heedful._runtime.tuning import lookup
from heedful._tools.search import measuring
from heedful._tools.search.calls import Recorder
from heedful._tools.search.compilers import Compilers
from heedful._tools.search.compiling import resources_of
from heedful._tools.search.replays import REPLAYS


def compile_candidates(path):
    # What this process has compiled before must not change a kernel's key.
    x = torch.zeros(1, 1, 20, 64, dtype=torch.bfloat16)
    with watching(run=False) as launches:
        heedful.attention(x[:, :, :1], x, x)
    launches[0][0].compile(launches[0][1])

    with Recorder() as recorder, watching(run=False):
        given = torch.zeros(3, 2, 4, 300, 64, dtype=torch.bfloat16)
        heedful.attention(*given, causal=True, sinks=torch.zeros(4))
    (call,) = recorder.calls()
    path.write_bytes(pickle.dumps(call))
    (key,) = measuring.survey(path)
    by_binary = {x.recipes[0].identity: x for x in measuring.propose(path, key, None, [])}
    proposals, compilers = [*by_binary.values()][:3], Compilers(2)
    compilers.start(x.recipes[0] for x in proposals)
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    for knobs, (recipe,) in proposals:
        assert not any(map(torch.is_tensor, tree_leaves(recipe.arguments))), "those would be copied"
        resources = compilers.result(recipe)
        with lookup.trying({key: knobs} if knobs else {}), watching(run=False) as launches:
            REPLAYS[call.operator](call.scratch())
        binary = launches[0][0].compile(launches[0][1])
        same = resources == resources_of(binary)
        yield {"hash": binary.hash, "was_cached": hits.pop(), "same_resources": same}
    compilers.close()


if __name__ == "__main__":
    pretend(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        print(json.dumps(list(compile_candidates(Path(folder, "call")))))
