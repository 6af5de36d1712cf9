"""Compare the sm90 machine code that two source trees compile to. It needs no GPU.

    python benchmarks/machine_code.py BEFORE/src AFTER/src [-k WORD ...]

Each tree is compiled with the `tests` beside it. A kernel is identical if only the places of its
parameters differ. Otherwise the loops that hold matrix products are compared, and the exit status
is 1 if one of them has other instructions, or the kernel has other registers or more spills.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

# Name: back end, head dim, and the kind of call in tests/compile_offline.py.
CASES = {
    "hopper-causal-64": ("hopper", 64, "causal"),
    "hopper-causal-128": ("hopper", 128, "causal"),
    "hopper-training-64": ("hopper", 64, "causal-training"),
    "hopper-training-128": ("hopper", 128, "causal-training"),
    "hopper-training-256": ("hopper", 256, "causal-training"),
    "hopper-mask": ("hopper", 128, "mask-training"),
    "hopper-options": ("hopper", 64, "options-training"),
    "hopper-segments": ("hopper", 64, "segments"),
    "hopper-decode": ("hopper", 128, {}),
    "hopper-decode-paged": ("hopper", 128, {"page_size": 16}),
    **{f"hopper-decode-{x}": ("hopper", 128, {"quant": x}) for x in ("fp8", "int8", "int4")},
    "hopper-decode-options": ("hopper", 128, {"tokens": 4, "options": True}),
    "hopper-prompt": ("hopper", 128, {"tokens": 1024}),
    "triton-training": ("triton", 64, "causal-training"),
    "triton-mask": ("triton", 64, "mask-training"),
    "triton-options": ("triton", 64, "options-training"),
    "triton-decode": ("triton", 128, {}),
    "triton-decode-int8": ("triton", 128, {"quant": "int8", "page_size": 16}),
}


def compile_case(name):
    """In a process that imports from one tree."""
    import compile_offline

    import heedful
    from heedful._runtime import launcher

    backend, dim, kind = CASES[name]
    compile_offline.pretend("sm90")
    with heedful.use_backend(backend), launcher.watching(run=False) as launches:
        compile_offline.call("bfloat16", dim, dim, kind, 512)
    binaries = (launch.compile(tensors) for launch, tensors in launches)
    return [
        {
            "kernel": x.name,
            "code": compile_offline.machine_code(x),
            "registers": compile_offline.resources_of(x).registers,
        }
        for x in {x.hash: x for x in binaries}.values()
    ]


def compile_tree(source, names):
    """Yields each case's kernels as soon as they are compiled."""
    path = [str(source), str(source.parent / "tests"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, __file__, "--compile", *names]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        yield from map(json.loads, child.stdout)
    if child.returncode:
        sys.exit(f"{source} did not compile")


def instructions(code):
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", code)
    return [(int(at, 16), re.sub(r"c\[0x0\]\[\w+\]", "parameter", text)) for at, text in found]


def hot_loops(listing):
    """The opcodes of each innermost loop that holds a product."""
    loops = []
    for place, (end, text) in enumerate(listing):
        if any("TRYWAIT" in x for _, x in listing[max(place - 3, 0) : place]):
            continue  # a wait's retries lie out of line, and jump back
        if (jump := re.search(r"BRA.*0x([0-9a-f]+)", text)) and (start := int(jump[1], 16)) < end:
            body = [re.sub(r"^@\S+ ", "", x).split()[0] for at, x in listing if start <= at <= end]
            if any("MMA" in x for x in body) and not any(start <= at for at, _ in loops):
                loops.append((start, Counter(body)))
    return [opcodes for _, opcodes in loops]


def compare(before, after):
    """Return whether it is as good, and a description."""
    listings = [instructions(x["code"]) for x in (before, after)]
    if listings[0] == listings[1]:
        return True, "identical"
    loops = [hot_loops(x) for x in listings]
    spills = [len(re.findall(r"\b(?:STL|LDL)", x["code"])) for x in (before, after)]
    facts = {
        "instructions": [len(x) for x in listings],
        "loops": [[loop.total() for loop in x] for x in loops],
        "registers": [before["registers"], after["registers"]],
        "spills": spills,
    }
    same = loops[0] == loops[1] and before["registers"] == after["registers"]
    verdict = "same loops" if loops[0] == loops[1] else "OTHER LOOPS"
    details = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in facts.items())
    return same and spills[1] <= spills[0], f"{verdict}: {details}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("-k", nargs="+", default=[""], help="only cases with one of these words")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in arguments.k)]
    trees = [compile_tree(x.resolve(), names) for x in (arguments.before, arguments.after)]
    failed = False
    for name, old, new in zip(names, *trees, strict=True):
        if [x["kernel"] for x in old] != [x["kernel"] for x in new]:
            failed = True
            print(f"{name:24}OTHER KERNELS")
            continue
        for before, after in zip(old, new, strict=True):
            good, description = compare(before, after)
            failed |= not good
            print(f"{name:24}{before['kernel']:20}{description}", flush=True)
    return int(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--compile"]:
        for case in sys.argv[2:]:
            print(json.dumps(compile_case(case)), flush=True)
    else:
        sys.exit(main())
