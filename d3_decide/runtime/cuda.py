"""Runs graphs on an NVIDIA GPU, replaying a captured CUDA graph for each small shape in use."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d3_decide.errors import D3Error, DeviceError
from d3_decide.runtime.backend import Embeddings, Prompt
from d3_decide.runtime.batches import BATCH_TOKENS, REPLAY_TOKENS, batch_inputs, plan_batches
from d3_decide.runtime.gpu_thread import on_gpu_thread, release_later
from d3_decide.runtime.session import Placement, Session, ort
from d3_decide.runtime.state_once import PRESENT
from d3_decide.stopping import check_stop
from d3_decide.types import Floats

MOST_CAPTURED = 128  # the provider cannot free a capture, so later shapes run without one
_NO_REPLAY = -1
_CODES = 255
_OUT_OF_MEMORY = ("out of memory", "Failed to allocate memory", "smaller than requested bytes", "ALLOC_FAILED")


@dataclass(frozen=True)
class _Capture:
    """A replay reads and writes the addresses that it was captured with."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    binding: Any
    options: Any


class DeviceTensor:
    """It stays on the GPU between runs, outside the session's arena, which a replay may overwrite."""

    def __init__(self, value: Any) -> None:
        self.value, self.shape = value, tuple(value.shape())

    def __del__(self) -> None:
        release_later([vars(self).pop("value")])


class CudaSession(Session):
    def __init__(self, path: Path, placement: Placement) -> None:
        super().__init__(path, placement)
        self._captures: dict[tuple[Any, ...], _Capture] = {}
        # Captures never run at once, so they share the buffers of one name and shape.
        self._buffers = weakref.WeakValueDictionary[tuple[str, tuple[int, ...]], Any]()
        _sessions.add(self)

    def __del__(self) -> None:
        held = [self._captures, self._session]
        del self._captures, self._session
        release_later(held)

    def outputs(
        self,
        inputs: Mapping[str, Any],
        extras: Sequence[str],
        *,
        release_memory: bool = False,
        turn: object = None,
        replay: bool = False,
    ) -> list[Any]:
        """Each `present/` output is a DeviceTensor, as an input may be. Memory is never released: captures use it."""
        return list(on_gpu_thread(lambda: self._guarded(self._execute, inputs, extras, replay)))

    def upload_array(self, array: Floats) -> DeviceTensor:
        tensor: DeviceTensor = on_gpu_thread(lambda: self._guarded(self._copy_to_device, array, array.shape))
        return tensor

    def load(self) -> Any:
        return self._session or on_gpu_thread(lambda: self._guarded(lambda: self._session))

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            super().load()
            return work(*arguments)
        except Exception as error:  # onnxruntime's errors share no narrower base
            message = str(error) if isinstance(error, D3Error) else f"the run failed on the GPU: {error}"
        # A fresh session gives its arena back and forgets any half-made capture.
        is_full = any(sign in message for sign in _OUT_OF_MEMORY)
        for session in list(_sessions) if is_full else [self]:
            session._captures, session._session = {}, None
        if is_full:
            raise DeviceError("the GPU ran out of memory; use fp16, a smaller model, or shorter or fewer prompts")
        raise DeviceError(message)

    def _execute(self, inputs: Mapping[str, Any], extras: Sequence[str], replay: bool) -> Any:
        shapes = {name: values.shape for name, values in inputs.items()}
        feed = {name: values.value if isinstance(values, DeviceTensor) else values for name, values in inputs.items()}
        is_temporary = False
        key, names = tuple(shapes.values()), [self._session.get_outputs()[0].name, *extras]
        if not (capture := self._captures.get(key)):
            if replay and len(self._captures) < MOST_CAPTURED:
                self._session.run(names[:1], feed, _run_options(_NO_REPLAY))  # a capture may not allocate or tune
                capture = self._captures[key] = self._bind(shapes, len(self._captures) + 1)
            elif any(name.startswith(PRESENT) for name in extras):
                capture, is_temporary = self._bind(shapes, _NO_REPLAY), True
            else:
                return self._session.run(names, feed, _run_options(_NO_REPLAY))
        for name, values in feed.items():
            capture.inputs[name].update_inplace(values)
        capture.binding.synchronize_inputs()
        self._session.run_with_iobinding(capture.binding, capture.options)

        def read_output(name: str) -> Any:
            value = capture.outputs[name]
            if not name.startswith(PRESENT):
                return value.numpy().copy()
            return DeviceTensor(value) if is_temporary else self._copy_to_device(value, value.shape())

        return list(map(read_output, names))

    def _bind(self, input_shapes: Mapping[str, tuple[int, ...]], graph_id: int) -> _Capture:
        binding, inputs, outputs = self._session.io_binding(), {}, {}
        buffers = {} if graph_id == _NO_REPLAY else self._buffers

        def get_buffer(declaration: Any, shape: tuple[int, ...]) -> Any:
            if (buffer := buffers.get(key := (declaration.name, shape))) is None:
                dtype = np.int64 if declaration.type == "tensor(int64)" else np.float32
                buffer = buffers[key] = ort.OrtValue.ortvalue_from_shape_and_type(
                    shape, dtype, *self._placement.buffers
                )
            return buffer

        sizes: dict[str | int, int] = {}  # of the symbolic dimensions
        for each in self._session.get_inputs():
            sizes |= zip(each.shape, input_shapes[each.name], strict=True)
            inputs[each.name] = get_buffer(each, input_shapes[each.name])
            binding.bind_ortvalue_input(each.name, inputs[each.name])
        for each in self._session.get_outputs():
            outputs[each.name] = get_buffer(each, tuple(sizes.get(size, size) for size in each.shape))
            binding.bind_ortvalue_output(each.name, outputs[each.name])
        return _Capture(inputs, outputs, binding, _run_options(graph_id))

    def _copy_to_device(self, source: Any, shape: Sequence[int]) -> DeviceTensor:
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, *self._placement.buffers)
        value.update_inplace(source)
        return DeviceTensor(value)


_sessions: weakref.WeakSet[CudaSession] = weakref.WeakSet()


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class CudaBackend:
    group_tokens = BATCH_TOKENS

    def __init__(self, session: CudaSession, shortest: int = 1) -> None:
        self._session, self._shortest = session, shortest

    @property
    def provider(self) -> str:
        return self._session.provider

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        rows = np.empty((len(prompts), _CODES + 2 * embeddings.table.shape[1] * features), np.float32)
        for batch in plan_batches([max(self._shortest, len(prompt.tokens)) for prompt in prompts]):
            check_stop()
            inputs = batch_inputs([prompts[number] for number in batch], embeddings, self._shortest)
            extras = ("mean_state", "last_state") * features
            outputs = self._session.outputs(inputs, extras, replay=inputs["tokens"].size <= REPLAY_TOKENS)
            rows[batch] = np.hstack([output[: len(batch)].reshape(len(batch), -1) for output in outputs])
        return rows
