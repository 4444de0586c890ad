"""Compiles a kernel when it is first called with a kind of arguments, and keeps it on disk."""

from __future__ import annotations

import ctypes
import hashlib
import struct
import tempfile
import threading
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir
from torch import Tensor, float32

from fedcaffe.engines.pytorch.kernels.emitter import FLOAT, INTEGER, KERNEL, POINTER, Code
from fedcaffe.engines.pytorch.kernels.processor import processor
from layers.cache_folder import cache_folder

_DIGEST_BYTES = 32
_COMPILING = threading.Lock()

# Read on import, or an upgrade during a run would store the old code under the new one's name.
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_SOURCE_DIGEST = hashlib.sha256(llvmlite.__version__.encode() + _SOURCES).hexdigest()

_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class _Loaded(NamedTuple):
    function: Callable[[bytes], None]
    address: int
    arguments: struct.Struct
    owner: llvm.ExecutionEngine


class Call(NamedTuple):
    """A kernel with its arguments."""

    function: Callable[[bytes], None]
    address: int
    arguments: bytes
    tensors: list[Tensor]
    """Those that the arguments point to."""
    source: Callable[..., None]
    """The function that wrote the kernel."""

    def run(self) -> None:
        self.function(self.arguments)


recorder: ContextVar[Callable[[Call], None] | None] = ContextVar("recorder", default=None)
"""While there is one, it is given each call, and no kernel runs."""


class _Slot:
    """An argument that is known only when the kernel runs."""

    def __init__(self, llvm_type: ir.Type, packing: str) -> None:
        self.llvm_type, self.packing = llvm_type, packing

    def __repr__(self) -> str:
        return str(self.llvm_type)


_ADDRESS = _Slot(POINTER, "Q")
_NUMBERS = {int: _Slot(INTEGER, "q"), float: _Slot(FLOAT, "f4x")}


class Kernel:
    """Decorates a function that writes a kernel, and takes a `Code` and then the call's arguments.

    Tensors, ints and floats, in tuples too, reach it as `Value`s. Anything else, such as None, a
    bool or a frozen dataclass, reaches it as it is, and each such value has a kernel of its own.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._loaded: dict[Any, _Loaded] = {}

    def __call__(self, *arguments: Any) -> None:
        (recorder.get() or Call.run)(self.bound(*arguments))

    def bound(self, *arguments: Any) -> Call:
        values: list[Any] = []
        tensors: list[Tensor] = []
        signature = _signature(arguments, values, tensors)
        loaded = self._loaded.get(signature) or self._first_call(signature)
        packed = loaded.arguments.pack(*values)
        return Call(loaded.function, loaded.address, packed, tensors, self._write)

    def _first_call(self, signature: Any) -> _Loaded:
        with _COMPILING:
            if signature not in self._loaded:
                self._loaded[signature] = self._load(signature)
        return self._loaded[signature]

    def _load(self, signature: Any) -> _Loaded:
        name, slots = self._write.__name__, list(_slots(signature))
        identity = repr((self._write.__module__, name, signature, processor(), _SOURCE_DIGEST))
        file = cache_folder() / "kernels" / f"{hashlib.sha256(identity.encode()).hexdigest()}.o"
        machine_code = _read(file)
        if machine_code is None:
            machine_code = _compiled(self._module(signature, slots))
            _store(file, machine_code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        address = engine.get_function_address(name)
        arguments = struct.Struct("=" + "".join(slot.packing for slot in slots))
        return _Loaded(_PROTOTYPE(address), address, arguments, engine)

    def _module(self, signature: Any, slots: list[_Slot]) -> ir.Module:
        module = ir.Module()
        function = ir.Function(module, KERNEL, self._write.__name__)
        code = Code(function, [slot.llvm_type for slot in slots])
        self._write(code, *_filled(signature, iter(code.arguments)))
        code.end()
        return module


def _rebuilt(like: tuple[Any, ...], items: list[Any]) -> Any:
    return tuple.__new__(type(like), items)


def _signature(arguments: tuple[Any, ...], values: list[Any], tensors: list[Tensor]) -> Any:
    """`arguments` with a slot in place of each thing that moves to `values`."""
    items = []
    for item in arguments:
        if type(item) in _NUMBERS:
            values.append(item)
            item = _NUMBERS[type(item)]
        elif isinstance(item, tuple):
            item = _signature(item, values, tensors)
        elif isinstance(item, Tensor):
            if item.dtype != float32:
                raise TypeError(f"a kernel reads float32, not {item.dtype}")
            values.append(item.data_ptr())
            tensors.append(item)
            item = _ADDRESS
        items.append(item)
    return _rebuilt(arguments, items)


def _slots(signature: Any) -> Iterator[_Slot]:
    if isinstance(signature, _Slot):
        yield signature
    elif isinstance(signature, tuple):
        for item in signature:
            yield from _slots(item)


def _filled(signature: Any, values: Iterator[Any]) -> Any:
    if isinstance(signature, tuple):
        return _rebuilt(signature, [_filled(item, values) for item in signature])
    return next(values) if isinstance(signature, _Slot) else signature


def _machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor().name, processor().features, jit=True)


def _compiled(module: ir.Module) -> bytes:
    machine, parsed = _machine(), llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The code comes vectorised and unrolled, so the full pipeline would only take longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(parsed))


def _read(file: Path) -> bytes | None:
    """The cached code, or None if it is missing or damaged, on which LLVM would abort."""
    with suppress(OSError):
        content = file.read_bytes()
        digest, machine_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(machine_code).digest() == digest:
            return machine_code
    return None


def _store(file: Path, machine_code: bytes) -> None:
    """Workers may store the same kernel at once. Without a cache, each run compiles it again."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            whole = Path(folder, file.name)
            whole.write_bytes(hashlib.sha256(machine_code).digest() + machine_code)
            whole.replace(file)
