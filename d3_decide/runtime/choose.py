"""Picks the graphs for a folder and a placement, and loads the decoder."""

from pathlib import Path

from d3_decide.errors import DeviceError, ModelError
from d3_decide.folder import ModelFolder
from d3_decide.runtime.backend import Backend, Runner
from d3_decide.runtime.blocks import BlockBackend
from d3_decide.runtime.buckets import BucketBackend
from d3_decide.runtime.cuda import CudaBackend, CudaSession
from d3_decide.runtime.cuda_blocks import CudaBlockBackend
from d3_decide.runtime.machine import usable_memory
from d3_decide.runtime.packed import PackedBackend
from d3_decide.runtime.session import CPU, Placement, Session
from d3_decide.runtime.state_once import WholePromptBackend
from d3_decide.runtime.streams import Streams

_MOST_OF_MEMORY = 0.75


def open_streams(folder: ModelFolder, placement: Placement) -> Streams:
    """Only onnxruntime's CPU provider takes several runs at once."""
    is_cpu = placement.providers[0][0] == CPU and not placement.uses_cuda_kernels and folder.metadata.format != "ncnn"
    return Streams(placement.threads if is_cpu else 1)


def open_backend(folder: ModelFolder, placement: Placement, streams: Streams, seq_len: int | None) -> Backend:
    if placement.uses_cuda_kernels:
        session = CudaSession(_graph(folder, "decoder", "cuda"), placement.with_replay())
        session.load()
        if folder.has_block_decoders:
            return CudaBlockBackend(session, seq_len or 1)
        return _accept_blocks(folder, CudaBackend(session, seq_len or 1))
    # Prepacking copies the weights into RAM. Without it, sessions share the mapped file, which the system can page out.
    fits = sum(file.bytes for file in folder.metadata.files.values()) < _MOST_OF_MEMORY * usable_memory()
    if seq_len is None and not folder.is_fixed:
        any_length = Session(_graph(folder, "decoder", "any_length"), placement, prepack=fits)
        any_length.load()
        return _open_any_length(folder, any_length, streams)
    files = {length: file for length, file in folder.buckets.items() if length >= (seq_len or 0)}
    if not files:
        maker = "d3 export" if folder.is_fixed else "export/prepare_model.py"
        raise ModelError(
            f"{folder.path} has no bucket of {seq_len} tokens or more (it has {sorted(folder.buckets) or 'none'}); "
            f"leave seq_len out, or convert with {maker} --seq-len {seq_len}"
        )
    prepack = fits and folder.is_fixed and len(files) == 1
    sessions = {length: _runner(folder, file, placement, prepack=prepack) for length, file in files.items()}
    sessions[min(sessions)].load()
    input_names = folder.graphs("decoder", "fixed")[0].inputs
    if folder.is_fixed:
        return BucketBackend(sessions, input_names, None, streams)
    any_length = Session(_graph(folder, "decoder", "any_length"), placement, prepack=False)
    return BucketBackend(sessions, input_names, _open_any_length(folder, any_length, streams), streams)


def _open_any_length(model_directory: ModelFolder, session: Session, streams: Streams) -> Backend:
    if model_directory.has_block_decoders:
        return BlockBackend(session, streams)
    return _accept_blocks(model_directory, PackedBackend(session, streams))


def _accept_blocks(model_directory: ModelFolder, backend: Backend) -> Backend:
    return WholePromptBackend(backend) if model_directory.is_state_once else backend


def vision_session(folder: ModelFolder, placement: Placement) -> Runner:
    if placement.uses_cuda_kernels:
        return CudaSession(_graph(folder, "vision", "cuda"), placement)
    return _runner(folder, _graph(folder, "vision", "fixed" if folder.is_fixed else "any_length"), placement)


def _runner(folder: ModelFolder, file: Path, placement: Placement, *, prepack: bool = True) -> Runner:
    if folder.metadata.format != "ncnn":
        return Session(file, placement, prepack=prepack)
    if (provider := placement.providers[0][0]) != CPU:
        raise DeviceError(f"{folder.path} is an ncnn export, which {provider} cannot run; leave providers out")
    from d3_decide.runtime.ncnn import NcnnSession

    return NcnnSession(file, placement.threads)


def _graph(folder: ModelFolder, role: str, kind: str) -> Path:
    for graph in folder.graphs(role, kind):
        return folder.path / graph.file
    raise ModelError(f"{folder.path} has no {kind} {role} graph; convert the model again")
