"""Take standalone programs through Inductor as if a GPU were here.

Inductor expands the operators, works out what each kernel writes, and copies the kernels' source.
That copy is then compiled for a named GPU, or run in Triton's interpreter at other lengths than
the traced ones. test_compilation.py runs this in a process of its own, with Triton's compiler
on, and reads one JSON record for each case.
"""

import copy
import functools
import json
import re
import sys
import tempfile
from unittest import mock

import sympy
import torch
import triton
from compile_offline import PRODUCTS, machine_code, pretend
from export_cases import KERNEL_CASES
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime import triton_heuristics
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction

import heedful
from heedful._runtime import gpu, launcher
from heedful.export import standalone

# Two processors, so that keys are split at small sizes too.
INTERPRETER = gpu.Gpu("interpreter", (0, 0), 2, 2**20, 2**20)


class CopiedKernel:
    """What Inductor would hand to Triton."""

    def __init__(self, name, source, interpret):
        def keep_settings(**settings):
            self.settings = settings
            return lambda function: function

        with (
            tempfile.NamedTemporaryFile("w", suffix=".py", dir=FOLDER, delete=False) as file,
            mock.patch.object(triton_heuristics, "user_autotune", keep_settings),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_cpu"),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
            mock.patch.object(triton, "jit", InterpretedFunction if interpret else triton.jit),
        ):
            print(source, file=file, flush=True)
            self.names = {"__name__": "copied", "__file__": file.name}
            exec(compile(source, file.name, "exec"), self.names)
        self.function = self.names[name]

    def run(self, *arguments, stream):
        self.function[arguments[-3:]](*arguments[:-3])

    def compile(self):
        meta, (options,) = self.settings["triton_meta"], self.settings["configs"]
        source = ASTSource(self.function, meta["signature"], meta["constants"], *meta["configs"])
        binary = triton.compile(source, options=options)
        code = machine_code(binary)
        return {
            "kernel": re.sub(r"_entry.*", "", binary.name),
            "shared_bytes": binary.metadata.shared,
            "products": len(re.findall(PRODUCTS, code)),
            "waits": code.count("WARPGROUP.DEPBAR"),
            "spills": code.count("STL"),
            "shared_limit": gpu.describe(None).shared_bytes,
            "wide_loads": len(re.findall(r"LDG\S*\.128|_dwordx4", code)),
        }


def writing_back(program):
    """A functionalized program returns its buffers' new values, which a package copies back."""
    signature, module = program.graph_signature, copy.deepcopy(program.graph_module)
    nodes, output = {x.name: x for x in module.graph.nodes}, module.graph.output_node()
    buffers = {target: nodes[name] for name, target in signature.inputs_to_buffers.items()}
    with module.graph.inserting_before(output):
        for name, target in signature.buffers_to_mutate.items():
            module.graph.call_function(torch.ops.aten.copy_.default, (buffers[target], nodes[name]))
    output.args = (output.args[0][len(signature.buffers_to_mutate) :],)
    module.recompile()
    return module


def through_inductor(program, interpret):
    """The compiled graph, and its kernels."""
    kernels = []

    def copy_kernel(self, name, source, device_str):
        kernels.append(CopiedKernel(name, source, interpret))
        return kernels[-1]

    inputs = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder")]
    with (
        mock.patch.object(AsyncCompile, "triton", copy_kernel),
        # It assumes that only of a GPU's tensors.
        mock.patch("torch._inductor.graph.should_assume_input_aligned", return_value=True),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch.no_grad(),
    ):
        return compile_fx(writing_back(program), inputs), kernels


def exported(case, dtype):
    with heedful.use_backend("triton"):
        return standalone(case.export("cpu", dtype))


def compile_case(name, target):
    pretend(target)
    _, kernels = through_inductor(exported(KERNEL_CASES[name], torch.bfloat16), False)
    return [x.compile() for x in kernels]


def assert_assumptions_hold(program, case):
    """A package checks none of what its compilation assumed."""
    names = program.graph_signature.user_inputs
    traced = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder") if x.name in names]
    for sizes in case.sizes:
        inputs = case.inputs("cpu", torch.float16, *sizes)
        values = {
            symbol.node._expr: size
            for fake, real in zip(traced, inputs, strict=True)
            for symbol, size in zip(fake.shape, real.shape, strict=True)
            if isinstance(symbol, torch.SymInt)
        }
        for guard in traced[0].fake_mode.shape_env.guards:
            assert guard.expr.subs(values) == sympy.true, (sizes, guard.expr, str(guard.sloc))


def prepare_case(name):
    pretend("sm80")
    gpu.describe = lambda device: INTERPRETER
    program = exported(KERNEL_CASES[name], torch.float16)
    compiled, kernels = through_inductor(program, True)
    state = [
        (program.state_dict | program.constants)[x.target]
        for x in program.graph_signature.input_specs
        if x.target is not None
    ]

    assert_assumptions_hold(program, KERNEL_CASES[name])

    def run():
        with mock.patch.object(gpu, "describe", lambda device: None):
            KERNEL_CASES[name].check(
                lambda *inputs: compiled(*state, *inputs), "cpu", torch.float16
            )
        return len(kernels)

    return run


if __name__ == "__main__":
    target, *names = sys.argv[1:]
    if target == "unanalysed":
        mock.patch("torch._higher_order_ops.triton_kernel_wrap.generate_ttir", None).start()
        target = "sm90"
    with tempfile.TemporaryDirectory() as FOLDER:
        if target == "interpreter":
            # The interpreter changes `triton.language`, so every trace comes before the first run.
            with mock.patch.object(launcher.Launch, "compile", launcher.Launch._check):
                runs = list(map(prepare_case, names))
            # The language's own helpers were defined for the compiler.
            interpreted = functools.cache(InterpretedFunction)
            triton.JITFunction.__call__ = lambda self, *a, **k: interpreted(self.fn)(*a, **k)
            print(json.dumps([run() for run in runs]))
        else:
            print(json.dumps([compile_case(name, target) for name in names]))
