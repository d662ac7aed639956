"""What is known of the installed onnxruntime without importing it."""

from importlib import metadata

from d3_decide.errors import PIP

GPU_INSTALL = f'{PIP} uninstall -y onnxruntime onnxruntime-gpu && {PIP} install "onnxruntime-gpu[cuda,cudnn]>=1.32"'


def package_clash() -> str | None:
    """onnxruntime and onnxruntime-gpu install the same module, and the later one overwrites the other."""
    if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. Run: {GPU_INSTALL}"
    return None
