"""A Python DSL for SIMD kernels, JIT-compiled for the host CPU with LLVM.

The Python code of a kernel runs once, to emit IR. Arithmetic on a `Value` emits an instruction, and
iterating over `KernelBuilder.range` emits a loop. A Python `for` is therefore unrolled, and a
Python `if` is resolved at compile time.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partialmethod
from typing import Any

import torch
from llvmlite import binding, ir

from meanflow_serve.engines.llvm.cpu_target import CpuTarget

FLOAT, INDEX, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
WORD_BYTES = 4


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or vector SSA value. Binary operations broadcast a scalar to a vector's lanes."""

    builder: "KernelBuilder"
    llvm: Any

    @property
    def lanes(self) -> int:
        return getattr(self.llvm.type, "count", 1)

    @property
    def _is_float(self) -> bool:
        return getattr(self.llvm.type, "element", self.llvm.type) == FLOAT

    def _broadcast_with(self, other: "Value | float") -> tuple[Any, Any]:
        if not isinstance(other, Value):
            return self.llvm, self.llvm.type(float(other) if self._is_float else other)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes).llvm, other.broadcast(lanes).llvm

    def _emit_binary(
        self, float_op: str, integer_op: str, other: "Value | float", flip: bool
    ) -> "Value":
        operands = self._broadcast_with(other)[:: -1 if flip else 1]
        if self._is_float:  # "contract" lets LLVM fuse a multiplication with an addition
            return self.builder.emit(float_op, *operands, flags=["contract"])
        return self.builder.emit(integer_op, *operands)

    __add__ = __radd__ = partialmethod(_emit_binary, "fadd", "add", flip=False)
    __mul__ = __rmul__ = partialmethod(_emit_binary, "fmul", "mul", flip=False)
    __sub__ = partialmethod(_emit_binary, "fsub", "sub", flip=False)
    __rsub__ = partialmethod(_emit_binary, "fsub", "sub", flip=True)
    __truediv__ = __floordiv__ = partialmethod(_emit_binary, "fdiv", "udiv", flip=False)
    __rtruediv__ = partialmethod(_emit_binary, "fdiv", "udiv", flip=True)
    __mod__ = partialmethod(_emit_binary, "frem", "urem", flip=False)
    __and__ = partialmethod(_emit_binary, "", "and_", flip=False)
    __lshift__ = partialmethod(_emit_binary, "", "shl", flip=False)

    def __neg__(self) -> "Value":
        return self.builder.emit("fneg", self.llvm)

    def _compare(self, relation: str, other: "Value | float") -> "Value":
        instruction = "fcmp_ordered" if self._is_float else "icmp_signed"
        return self.builder.emit(instruction, relation, *self._broadcast_with(other))

    __lt__, __gt__ = partialmethod(_compare, "<"), partialmethod(_compare, ">")

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return self.builder.emit("select", condition.llvm, *self._broadcast_with(otherwise))

    def maximum(self, other: "Value | float") -> "Value":
        """Returns the lanewise maximum. Like `minimum`, it propagates a NaN in `self`."""
        return self.builder.emit("select", (self < other).llvm, *self._broadcast_with(other)[::-1])

    def minimum(self, other: "Value | float") -> "Value":
        return self.builder.emit("select", (self > other).llvm, *self._broadcast_with(other)[::-1])

    def call_intrinsic(self, name: str) -> "Value":
        """Applies a unary floating-point LLVM intrinsic, such as "sqrt" or "fabs"."""
        suffix = f"v{self.lanes}f32" if self.lanes > 1 else "f32"
        return self.builder.call(f"llvm.{name}.{suffix}", self.llvm.type, self)

    def convert(self, instruction: str, element_type: Any) -> "Value":
        """Converts each lane to `element_type` with an LLVM cast, such as "trunc" or "sitofp"."""
        llvm_type = ir.VectorType(element_type, self.lanes) if self.lanes > 1 else element_type
        return self.builder.emit(instruction, self.llvm, llvm_type)

    def bitcast(self, element_type: Any) -> "Value":
        """Reinterprets the bits as a vector of `element_type`."""
        old_bits, new_bits = (
            getattr(t, "width", 32) for t in (self.llvm.type.element, element_type)
        )
        lanes = self.lanes * old_bits // new_bits
        return self.builder.emit("bitcast", self.llvm, ir.VectorType(element_type, lanes))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Selects `lanes` from the concatenation of `self` and `other`."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return self.builder.emit("shuffle_vector", self.llvm, (other or self).llvm, mask)

    def extract_lane(self, index: int) -> "Value":
        return self.builder.emit("extract_element", self.llvm, INDEX(index))

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        single_lane = ir.VectorType(self.llvm.type, 1)(None)
        return self.builder.emit("insert_element", single_lane, self.llvm, INDEX(0)).shuffle(
            [0] * lanes
        )

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduces the lanes to a scalar with `combine`."""
        if (half := self.lanes // 2) == 1:
            return combine(self.extract_lane(0), self.extract_lane(1))
        halves = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        return combine(*halves).reduce(combine)


Index = Value | int


def tree_reduce(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduces `values` pairwise, which gives a shorter dependency chain than a left fold."""
    if not (half := len(values) // 2):
        return values[0]
    return combine(tree_reduce(combine, values[:half]), tree_reduce(combine, values[half:]))


@dataclass(frozen=True, eq=False)
class Pointer:
    """A pointer to 32-bit words, which are loaded as floats. Offsets count words."""

    builder: "KernelBuilder"
    llvm: Any

    def __add__(self, words: Index) -> "Pointer":
        builder, indices = self.builder, [self.builder.make_index(words).llvm]
        return Pointer(builder, builder.ir_builder.gep(self.llvm, indices, source_etype=FLOAT))

    def load(self, offset: Index = 0, lanes: int = 1) -> Value:
        llvm_type = ir.VectorType(FLOAT, lanes) if lanes > 1 else FLOAT
        return self.builder.emit("load", (self + offset).llvm, align=WORD_BYTES, typ=llvm_type)

    def store(self, offset: Index, value: Value, nontemporal: bool = False) -> None:
        align = WORD_BYTES * (value.lanes if nontemporal else 1)
        store = self.builder.ir_builder.store(value.llvm, (self + offset).llvm, align=align)
        if nontemporal:
            store.set_metadata("nontemporal", store.module.add_metadata([ir.IntType(32)(1)]))

    def prefetch(self, offset: Index = 0) -> None:
        """Prefetches a cache line into L2. An invalid address does not fault."""
        hints = (Value(self.builder, ir.IntType(32)(x)) for x in (0, 2, 1))  # read, L2, data cache
        self.builder.call("llvm.prefetch.p0", ir.VoidType(), self + offset, *hints)


class Variable:
    """A mutable value, such as a loop accumulator. LLVM promotes its stack slot to a register."""

    def __init__(self, initial_value: Value) -> None:
        self._builder, ir_builder = initial_value.builder, initial_value.builder.ir_builder
        with ir_builder.goto_entry_block():
            self._slot = ir_builder.alloca(initial_value.llvm.type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        return self._builder.emit("load", self._slot)

    @value.setter
    def value(self, new_value: Value) -> None:
        self._builder.ir_builder.store(new_value.llvm, self._slot)


class KernelBuilder:
    """Emits one kernel function, which every thread calls with an array of addresses."""

    COUNTER_COUNT = 4  # the argument array starts with this many atomic counters, set to zero

    def __init__(self, target: CpuTarget, lanes: int | None = None) -> None:
        self.target, self.lanes = target, lanes or target.lanes
        self._module = ir.Module()
        self._function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [POINTER]), "run")
        entry, body = (self._function.append_basic_block() for _ in range(2))
        ir.IRBuilder(entry).branch(body)
        self.ir_builder = ir.IRBuilder(body)
        self._counters = iter(range(self.COUNTER_COUNT))

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        """Emits the instruction that the `IRBuilder` method of that name builds."""
        return Value(self, getattr(self.ir_builder, instruction)(*operands, **options))

    def _get_slot(self, index: int) -> Any:
        return self.ir_builder.gep(self._function.args[0], [INDEX(index)], source_etype=INDEX)

    def load_arguments(self, count: int) -> list[Pointer]:
        slots = (self._get_slot(self.COUNTER_COUNT + i) for i in range(count))
        return [Pointer(self, self.ir_builder.load(slot, typ=POINTER)) for slot in slots]

    def make_index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else Value(self, INDEX(number))

    def make_scalar(self, number: float) -> Value:
        return Value(self, FLOAT(float(number)))

    def make_vector(self, numbers: float | Sequence[float]) -> Value:
        return Value(self, ir.VectorType(FLOAT, self.lanes)(numbers))

    def call(self, name: str, return_type: Any, *arguments: Value | Pointer) -> Value:
        operands = [argument.llvm for argument in arguments]
        signature = ir.FunctionType(return_type, [operand.type for operand in operands])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self.emit("call", function, operands)

    def if_then(self, condition: Value) -> AbstractContextManager[object]:
        return self.ir_builder.if_then(condition.llvm)

    def _emit_loop(self, get_next_index: Callable[[], Value], stop: Index) -> Iterator[Value]:
        header, body, exit_block = (self._function.append_basic_block() for _ in range(3))
        self.ir_builder.branch(header)
        self.ir_builder.position_at_end(header)
        index = get_next_index()
        self.ir_builder.cbranch((index < stop).llvm, body, exit_block)
        self.ir_builder.position_at_end(body)
        yield index
        self.ir_builder.branch(header)
        self.ir_builder.position_at_end(exit_block)

    def range(self, stop: Index, step: int = 1, start: Index = 0) -> Iterator[Value]:
        counter = Variable(self.make_index(start))
        for index in self._emit_loop(lambda: counter.value, stop):
            yield index
            counter.value = index + step

    def unrolled_range(self, stop: int, step: int) -> Iterable[Index]:
        """Returns a `range` that is fully unrolled if it has at most 8 iterations."""
        return range(0, stop, step) if stop <= 8 * step else self.range(stop, step)

    def _allocate_counter(self) -> Callable[[], Value]:
        slot = self._get_slot(next(self._counters))
        return lambda: self.emit("atomic_rmw", "add", slot, INDEX(1), "monotonic")

    def get_thread_index(self) -> Value:
        """Returns a distinct index for each thread, counting from 0."""
        return self._allocate_counter()()

    def parallel_range(self, count: int) -> Iterator[Value]:
        """Emits a parallel loop with dynamic scheduling: an idle thread takes the next index."""
        return self._emit_loop(self._allocate_counter(), count)

    def emit_barrier(self) -> None:
        self.call("GOMP_barrier", ir.VoidType())

    def compile(self) -> bytes:
        """Returns the kernel's object code, for `load_kernel`."""
        self.ir_builder.ret_void()
        machine = _create_target_machine(self.target)
        module = binding.parse_assembly(str(self._module))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        tuning = binding.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = False
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


def load_kernel(object_code: bytes, target: CpuTarget) -> Callable[..., None]:
    """Returns a function that takes the argument addresses and runs the kernel in parallel."""
    machine, run_parallel = _create_target_machine(target), _load_openmp()
    execution_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    execution_engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    execution_engine.finalize_object()
    entry, zeros = execution_engine.get_function_address("run"), (0,) * KernelBuilder.COUNTER_COUNT

    def launch(*addresses: int, keep_alive: object = execution_engine) -> None:
        slots = (ctypes.c_int64 * (len(zeros) + len(addresses)))(*zeros, *addresses)
        run_parallel(entry, slots, torch.get_num_threads(), 0)

    return launch


def _create_target_machine(target: CpuTarget) -> Any:
    _load_openmp()
    llvm_target = binding.Target.from_default_triple()
    return llvm_target.create_target_machine(target.name, target.features, opt=2)


@cache
def _load_openmp() -> Any:
    """Initializes LLVM, and returns `GOMP_parallel` from PyTorch's OpenMP runtime.

    A second thread pool would compete with PyTorch's, whose idle threads spin-wait.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    library = ctypes.CDLL(torch._C.__file__)
    binding.add_symbol("GOMP_barrier", ctypes.cast(library.GOMP_barrier, ctypes.c_void_p).value)
    # The arguments are the function, its argument, the thread count and flags.
    library.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
    return library.GOMP_parallel
