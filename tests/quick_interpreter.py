"""Spares Triton's interpreter work that changes no result, which is most of its time.

Triton's front end turns each operation into calls of a builder, which here computes with NumPy.
Like a compiler, it goes by the operands' types and never by their values. So it runs once for each
signature, with all its checks, and afterwards only its calls of the builder are repeated.
"""

import ctypes
import functools
import types
from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

# With constant arguments, these give the same every time.
CONSTANT = ("get_", "create_splat", "create_make_range")
PLAIN = (bool, int, str, type(None), tl.PropagateNan)
FEWEST_GATHERED = 256  # Triton's own loop is quicker to start, and slower for each entry
FIRST_ADDRESS, ADDRESSES = 8, 2**56  # NumPy takes no null pointer


class UnknownError(Exception):
    """An argument or a result that cannot be replayed."""


def install():
    # It would look for integer overflow, but only reports it in debug mode.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
    interpreter._patch_attr = lambda owner, name, member, *_: setattr(owner, name, replayed(member))
    _set_up_once()
    _build_types_once()
    _lighten_builder()


def replayed(builtin):
    replays = {}

    def call(*arguments, **keywords):
        if interpreter_semantic.builder is not interpreter_builder:  # inside a recording
            return builtin(*arguments, **keywords | {"_semantic": interpreter_semantic})
        keywords.pop("_semantic", None)
        signature, handles = [*keywords], []
        try:
            for x in (*arguments, *keywords.values()) if keywords else arguments:
                if type(x) is tl.tensor:
                    signature.append(x.type.name)
                    handles.append(x.handle)
                else:
                    signature.append(_describe(x))
        except UnknownError:
            return builtin(*arguments, **keywords, _semantic=interpreter_semantic)
        if replay := replays.get(key := tuple(signature)):
            return replay(*handles)
        result, replays[key] = Recorder().record(builtin, arguments, keywords)
        return result

    return call


def _describe(x):
    kind = type(x)
    if kind in PLAIN:
        return kind, x
    if kind is tl.constexpr:
        return kind, _describe(x.value)
    if kind is float:
        return kind, x.hex()  # tells the zeros apart, and equates NaNs
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_describe, x)
    if kind is slice and x == slice(None):
        return kind
    if isinstance(x, tl.dtype):
        return kind, x.name
    raise UnknownError


class Recorder:
    """Stands in for the builder, and writes its calls down as a function of the operands."""

    def __init__(self):
        self.lines, self.globals = [], {"tensor": tl.tensor}
        self.variables = {}  # by id: a name, and the value, so that the id stays taken
        self.constants = {}

    def record(self, builtin, arguments, keywords):
        arguments = list(map(self._operand, arguments))
        keywords = {name: self._operand(x) for name, x in keywords.items()}
        header = f"def replay({', '.join(name for name, _ in self.variables.values())}):"
        interpreter_semantic.builder = self
        try:
            result = builtin(*arguments, **keywords, _semantic=interpreter_semantic)
        finally:
            interpreter_semantic.builder = interpreter_builder
        if type(result) is not tl.tensor or None in self.lines:
            return result, None
        last = self._call("tensor", (result.handle, result.type))
        if last is None:
            return result, None
        exec(_compile("\n ".join([header, *self.lines, f"return {last}"])), self.globals)
        return result, self.globals["replay"]

    def __getattr__(self, name):
        member = getattr(interpreter_builder, name)
        return functools.partial(self._step, name, member) if callable(member) else member

    def _step(self, name, method, *arguments):
        result = method(*arguments)
        if name.startswith(CONSTANT) and not any(id(x) in self.variables for x in arguments):
            self.constants[id(result)] = result
        else:
            call = self._call(self._global(method), arguments)
            self.lines.append(call and f"{self._variable(result)} = {call}")
        return result

    def _call(self, function, arguments):
        """None if an argument came from neither the operands nor the builder."""
        names = []
        for x in arguments:
            if id(x) in self.variables:
                names.append(self.variables[id(x)][0])
            elif isinstance(x, TensorHandle) and id(x) not in self.constants:
                return None
            else:
                names.append(self._global(x))
        return f"{function}({', '.join(names)})"

    def _operand(self, x):
        """With a handle of its own, since `x * x` has the signature of `x * y`."""
        if type(x) is tl.tensor:
            x = tl.tensor(TensorHandle(x.handle.data, x.handle.dtype), x.type)
            self._variable(x.handle)
        return x

    def _variable(self, value):
        if value is None:
            return "_"
        return self.variables.setdefault(id(value), (f"x{len(self.variables)}", value))[0]

    def _global(self, value):
        self.globals[name := f"c{len(self.globals)}"] = value
        return name


@functools.cache
def _compile(source):
    return compile(source, "<replay>", "exec")


def _set_up_once():
    """It would patch the language at each launch, and again at each call of a helper."""
    patch, patched = interpreter._patch_lang, set()
    stays = types.SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function not in patched:
            patched.add(function)
            patch(function)
        return stays

    def call(helper, *arguments, **keywords):
        if helper.fn not in patched:
            patch_once(helper.fn)
        return helper.rewrite()(*arguments, **keywords)

    interpreter._patch_lang, interpreter.InterpretedFunction.__call__ = patch_once, call


def _build_types_once():
    """It would work out a shape's and a type's attributes for each value."""
    init_block, init_tensor, look_up = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks, tensors, numpy_dtypes = {}, {}, {}

    def block(self, element, shape):
        key = element.name, *map(tl.core._unwrap_if_constexpr, shape)
        if key not in blocks:
            init_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = tensors[type.name].copy()
        self.handle = handle

    def numpy_dtype(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = look_up(kind)
        return numpy_dtypes[kind.name]

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_dtype


def _lighten_builder():
    """The same arrays, without the Python that NumPy and the builder wrap them in."""
    binary_op, masked_load = interpreter_builder.binary_op, interpreter_builder.create_masked_load

    def handle(self, data, dtype):
        self.data, self.dtype, self.attr = data, dtype, {}

    def binary(left, right, operation):
        data = operation(left.data, right.data)
        if data.itemsize > left.data.itemsize:
            return binary_op(left, right, operation)
        return TensorHandle(data, left.dtype.scalar)

    def splat(kind, x):
        data = np.empty(_sizes(kind.shape), interpreter._get_np_dtype(x.dtype))
        data[...] = x.data
        return TensorHandle(data, x.dtype.scalar)

    def broadcast(x, shape):
        data = np.empty(_sizes(shape), x.data.dtype)
        data[...] = x.data
        return TensorHandle(data, x.dtype.scalar)

    def expand_dims(x, axis):
        return TensorHandle(x.data[(slice(None),) * axis + (None,)], x.dtype.scalar)

    def load(pointers, mask, other, *hints):
        if pointers.data.size < FEWEST_GATHERED:
            return masked_load(pointers, mask, other, *hints)
        kind, live = pointers.get_element_ty(), mask.data.astype(bool, copy=False)
        dtype = interpreter._get_np_dtype(kind)
        data = np.zeros(live.shape, dtype) if other is None else other.data.astype(dtype, order="C")
        data[live] = _memory(dtype)[pointers.data[live].view(np.int64) - FIRST_ADDRESS]
        return TensorHandle(data, kind)

    TensorHandle.__init__ = handle
    vars(interpreter_builder).update(
        binary_op=binary,
        create_masked_load=load,
        create_splat=splat,
        create_broadcast=broadcast,
        create_expand_dims=expand_dims,
    )


@functools.cache
def _memory(dtype):
    """The value at every address. Like a kernel's load, a wrong index can crash."""
    space = (ctypes.c_char * (ADDRESSES + dtype.itemsize)).from_address(FIRST_ADDRESS)
    return np.ndarray((ADDRESSES,), dtype, space, strides=(1,))


def _sizes(shape):
    return getattr(shape, "values", shape)
