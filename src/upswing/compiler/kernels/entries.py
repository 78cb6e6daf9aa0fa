"""Has Numba compile a kernel, and writes its entry point: for a `Program`, or for a call from Python.

The result needs nothing of Numba's when it runs, so a process that finds it in the cache never imports this file.
"""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, compiler, types
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from upswing.compiler.kernels.jit import ALIGNED, CONTIGUOUS, FLAGS, PREPARATIONS, WRITEABLE, Kernel
from upswing.compiler.kernels.loader import target_machine

# Without Numba's runtime a kernel cannot allocate, and pays no reference count on an array or its slices.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# A callee would otherwise take these from whichever kernel calls it first.
OPTIONS |= {"nopython": True, "fastmath": False, "forceinline": False}

BYTE, INT, WORD, POINTER = cgutils.int8_t, cgutils.int32_t, ir.IntType(64), cgutils.voidptr_t
# What follows Python's header in an array and in a dtype. NumPy's C interface fixes both.
ARRAY = ir.LiteralStructType([POINTER, INT, WORD.as_pointer(), WORD.as_pointer(), POINTER, POINTER, INT])
DATA, AXES, SHAPE, STRIDES, BASE, DTYPE, ARRAY_FLAGS = range(7)
DESCRIPTION = ir.LiteralStructType([POINTER, BYTE, BYTE, BYTE])
SCALAR_TYPE, KIND, LETTER, BYTE_ORDER = range(4)
SWAPPED = ">" if sys.byteorder == "little" else "<"

CONTEXT = cpu_target.target_context
CONTEXT.refresh()


class _Library(CPUCodeLibrary):
    """A function's instructions as they were written. Numba's own kind would optimise them and make machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(target_machine().target_data)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _compiled(kernel: Kernel, kinds: tuple[Any, ...]) -> Any:
    while PREPARATIONS:
        PREPARATIONS.pop(0)()
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), OPTIONS | kernel.options)
    flags.no_compile, library = True, _Library(CONTEXT.codegen(), kernel.name)
    return compiler.compile_extra(cpu_target.typing_context, CONTEXT, kernel.function, kinds, None, flags, {}, library)


def _call_compiled(builder: Any, callee: Any, values: Sequence[Any], *attributes: str) -> tuple[Any, Any]:
    """Gives Numba's status and the result."""
    function, signature = CONTEXT.declare_function(builder.module, callee.fndesc), callee.signature
    status, result = CONTEXT.call_conv.call_function(
        builder, function, signature.return_type, signature.args, values, attributes
    )
    return status, result


def type_of_kernel(kernel: Kernel) -> Any:
    """As other kernels see it: an intrinsic that calls it."""

    def resolve(_: Any, *kinds: Any) -> Any:
        callee = _compiled(kernel, tuple(map(types.unliteral, kinds)))

        def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            context.add_linking_libs([callee.library])
            attributes = ["noinline"] if kernel.stays_apart else []
            status, result = _call_compiled(builder, callee, cgutils.unpack_tuple(builder, given[0]), *attributes)
            with builder.if_then(status.is_error, likely=False):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return callee.signature.return_type(types.StarArgTuple.from_types(callee.signature.args)), build

    resolve.__name__ = kernel.function.__name__
    return type_of_intrinsic(resolve)


def type_of_intrinsic(definition: Any) -> Any:
    made = intrinsic(definition)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(made)


class _Entry:
    """The function `name`, which is to call `kernel` on arguments of these type `codes`."""

    def __init__(self, kernel: Kernel, name: str, codes: Sequence[str], form: Any) -> None:
        self.kinds, self._name = tuple(map(_numba_type, codes)), name
        self._compiled = _compiled(kernel, self.kinds)
        self.returns = self._compiled.signature.return_type
        function = ir.Function(CONTEXT.create_module(name), form, name)
        self.given, self.builder = function.args, ir.IRBuilder(function.append_basic_block())

    def call(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """Gives whether it raised, and its result."""
        status, result = _call_compiled(self.builder, self._compiled, values)
        return status.is_error, result

    def array(self, kind: Any, data: Any, shape: Sequence[Any], strides: Sequence[Any]) -> Any:
        struct = CONTEXT.make_array(kind)(CONTEXT, self.builder)
        size = CONTEXT.get_abi_sizeof(CONTEXT.get_data_type(kind.dtype))
        data = self.builder.bitcast(data, struct.data.type)
        CONTEXT.populate_array(struct, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return struct._getvalue()

    def module(self) -> Any:
        """Only the entry can be seen from outside, since Numba numbers its helpers anew in each process."""
        library = _Library(CONTEXT.codegen(), self._name)
        library.add_ir_module(self.builder.module)
        library.add_linking_library(self._compiled.library)
        library.finalize()
        module = library._final_module
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != self._name:
                value.linkage = "internal"
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.slp_vectorization = True, False
        passes = llvm.create_pass_builder(target_machine(), options)
        passes.getModulePassManager().run(module, passes)
        for value in (*module.functions, *module.global_variables):
            assert not value.name.startswith(("numba", "NRT_")), f"{self._name} would need {value.name} when it runs."
        return module


@global_compiler_lock
def for_program(kernel: Kernel, name: str, codes: Sequence[str]) -> Any:
    """An LLVM module with `void name(words, step)`, whose words are as `Program` encodes them."""
    entry = _Entry(kernel, name, codes, ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD]))
    builder, (words, step) = entry.builder, entry.given
    word = (builder.load(builder.gep(words, [WORD(i)])) for i in itertools.count())
    entry.call([_decoded(entry, kind, word, step) for kind in entry.kinds])
    builder.ret_void()
    return entry.module()


def _decoded(entry: _Entry, kind: Any, word: Iterator[Any], step: Any) -> Any:
    builder = entry.builder
    if not isinstance(kind, types.Array):
        return builder.bitcast(next(word), CONTEXT.get_value_type(kind))
    data = builder.inttoptr(builder.add(next(word), builder.mul(next(word), step)), POINTER)
    return entry.array(kind, data, *([next(word) for _ in range(kind.ndim)] for _ in range(2)))


@global_compiler_lock
def for_python(kernel: Kernel, name: str, codes: Sequence[str]) -> Any:
    """An LLVM module with `object name(known, arguments)`, which lets other threads run meanwhile.

    `known` holds each argument's type, then what to return if `arguments` are of other kinds, and what to raise.
    """
    entry = _Entry(kernel, name, codes, ir.FunctionType(POINTER, [POINTER, POINTER]))
    builder, (known, arguments) = entry.builder, entry.given
    python = functools.partial(_call, builder)

    def item(items: Any, k: int) -> Any:
        return python("PyTuple_GetItem", POINTER, items, WORD(k))

    declined = builder.append_basic_block()
    with builder.goto_block(declined):
        python("Py_IncRef", ir.VoidType(), answer := item(known, len(codes)))
        builder.ret(answer)

    def require(left: Any, relation: str, right: Any) -> None:
        builder.cbranch(builder.icmp_unsigned(relation, left, right), rest := builder.append_basic_block(), declined)
        builder.position_at_end(rest)

    require(python("PyTuple_Size", WORD, arguments), "==", WORD(len(codes)))
    values = []
    for k, (code, kind) in enumerate(zip(codes, entry.kinds, strict=True)):
        given = item(arguments, k)
        require(_class_of(builder, given), "==", item(known, k))
        if not isinstance(kind, types.Array):
            values.append(_unboxed(builder, given, kind))
            continue
        array = _fields(builder, given, ARRAY)
        require(array[AXES], "==", INT(kind.ndim))
        require(builder.and_(array[ARRAY_FLAGS], INT(FLAGS)), "==", INT(int(code.partition(":")[2])))
        dtype = _fields(builder, array[DTYPE], DESCRIPTION)
        require(dtype[LETTER], "==", BYTE(ord(code[0])))
        require(dtype[BYTE_ORDER], "!=", BYTE(ord(SWAPPED)))
        sizes = ([builder.load(builder.gep(array[of], [WORD(i)])) for i in range(kind.ndim)] for of in (SHAPE, STRIDES))
        values.append(entry.array(kind, array[DATA], *sizes))
    with builder.if_then(cgutils.is_not_null(builder, python("PyErr_Occurred", POINTER)), likely=False):
        builder.ret(POINTER(None))

    thread = python("PyEval_SaveThread", POINTER)
    raised, result = entry.call(values)
    python("PyEval_RestoreThread", ir.VoidType(), thread)
    with builder.if_then(raised, likely=False):
        message = CONTEXT.insert_const_string(builder.module, f"The kernel {kernel.function.__name__} raised an error.")
        python("PyErr_SetString", ir.VoidType(), item(known, len(codes) + 1), message)
        builder.ret(POINTER(None))
    builder.ret(_boxed(builder, result, entry.returns))
    return entry.module()


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    form = ir.FunctionType(returns, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, form, name), arguments)


def _class_of(builder: Any, given: Any) -> Any:
    """It is the last word of an object's header."""
    return builder.load(builder.bitcast(builder.gep(given, [WORD(object.__basicsize__ - 8)]), POINTER.as_pointer()))


def _fields(builder: Any, given: Any, layout: Any) -> list[Any]:
    body = builder.load(builder.bitcast(builder.gep(given, [WORD(object.__basicsize__)]), layout.as_pointer()))
    return [builder.extract_value(body, k) for k in range(len(layout.elements))]


def _unboxed(builder: Any, given: Any, kind: Any) -> Any:
    if kind == types.none:
        return CONTEXT.get_dummy_value()
    if kind == types.boolean:
        return cgutils.is_true(builder, _call(builder, "PyObject_IsTrue", INT, given))
    if isinstance(kind, types.Integer):
        return CONTEXT.cast(builder, _call(builder, "PyLong_AsLongLong", WORD, given), types.int64, kind)
    return CONTEXT.cast(builder, _call(builder, "PyFloat_AsDouble", ir.DoubleType(), given), types.float64, kind)


def _boxed(builder: Any, result: Any, kind: Any) -> Any:
    python = CONTEXT.get_python_api(builder)
    if kind == types.none:
        build = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(POINTER, [POINTER], True), "Py_BuildValue"
        )
        return builder.call(build, [CONTEXT.insert_const_string(builder.module, "")])
    if kind == types.boolean:
        return python.bool_from_bool(result)
    if isinstance(kind, types.Integer):
        return _call(builder, "PyLong_FromLongLong", POINTER, CONTEXT.cast(builder, result, kind, types.int64))
    return python.float_from_double(CONTEXT.cast(builder, result, kind, types.float64))


def _numba_type(code: str) -> Any:
    if code == "None":
        return types.none
    dtype = numba.from_dtype(np.dtype(code[0]))
    if len(code) == 1:
        return dtype
    axes, _, listed = code[1:].partition(":")
    flags = int(listed or ALIGNED | WRITEABLE)
    layout = "C" if flags & CONTIGUOUS else "A"
    return types.Array(dtype, int(axes), layout, readonly=not flags & WRITEABLE, aligned=bool(flags & ALIGNED))
