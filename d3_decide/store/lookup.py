"""From what the user named to a model folder. Finding a converted model reads its metadata and nothing more."""

import difflib
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard, get_args

from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.inference.json_values import plain
from d3_decide.store import checkpoint, digests, names
from d3_decide.store.local import inventory, origin, removal, staging
from d3_decide.store.local.lock import locked
from d3_decide.store.local.places import folder_variable, stored, variant
from d3_decide.store.published import MODEL_NAMES, SIZES
from d3_decide.types import Precision

_EARLIER_PORT_METADATA = "graph_meta.json"


def locate(model: str | os.PathLike[str], precision: str | None = None) -> ModelFolder:
    """The folder for a size, "tiny", a converted folder or a checkpoint folder, converting on first use.

    Only a `str` can be a size: a path object is always a folder. `precision=None` takes a converted folder's own.
    A `str` may also be a variant such as "lite-int8", or the name of a fine-tune that was fetched.
    """
    _require_precision(precision)
    with system_errors(model):
        model, precision = _without_suffix(model, precision)
        source = _source(model, precision)
        if isinstance(source, Path):
            return _from_folder(source, precision)
        return _convert_once(source, precision)


def locate_twin(model: str | os.PathLike[str], precision: str) -> ModelFolder:
    """As `locate`; but for a converted folder of another precision, it converts what that folder was made from."""
    _require_precision(precision)
    with system_errors(model):
        model, _ = _without_suffix(model, None)
        source = _source(model, precision)
        if isinstance(source, Path) and (source / METADATA_FILE).exists():
            folder = ModelFolder.open(source)
            if folder.metadata.precision == precision:
                return folder
            advice = (
                "Give the checkpoint or the size itself; or the lower-precision folder, with an fp32 one as --baseline."
            )
            source = origin.of(folder, f"no {precision} twin can be made", advice)
        return _from_folder(source, precision) if isinstance(source, Path) else _convert_once(source, precision)


def needs_fetching(model: str | os.PathLike[str], precision: str | None = None) -> bool:
    """Whether `locate` would turn to a Release, the Hub, or the Hub's download cache."""
    with system_errors(model):
        model, precision = _without_suffix(model, precision)
        source = _source(model, precision)
        return source in SIZES and not (stored(variant(str(source), precision)) / METADATA_FILE).exists()


def installed(model: str | Path, precision: str | None = None) -> inventory.Entry:
    """The converted folder that the engine would use. It also takes any name in the store."""
    if isinstance(model, str) and model not in inventory.VARIANTS and (path := inventory.stored_folder(model)):
        model = path
    name, precision = _without_suffix(model, precision)
    source = _source(name, precision)
    is_converted = isinstance(source, Path) and not checkpoint.is_checkpoint(source)
    if not (path := Path(source) if is_converted else origin.place(source, precision)).is_dir():
        advice = "`d3 pull` or its first use installs it" if isinstance(model, str) else "Its first use converts it"
        raise ModelError(f"{model} is not installed. {advice}; `d3 list` shows what is installed.")
    return inventory.examine(path)


def prepare(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    seq_lens: Sequence[int] | None = None,
    vision: bool = True,
    size: str | None = None,
) -> ModelFolder:
    """Convert a size, "tiny" or a checkpoint folder into `out`, with these buckets (default: the usual ones).

    A model that is already in `out` is replaced, once the new one has passed its checks. Other files are left alone.
    Without `vision`, the vision tower is left out and the model reads text only.
    With `size`, a checkpoint folder is refused unless it holds that size's pinned files.
    """
    _require_precision(precision)
    with system_errors(model):
        source, target = convertible(plain(model)), Path(plain(out)).expanduser().resolve()
        from d3_decide.store.building import build

        with locked(target):
            return build(source, target, plain(precision), seq_lens, vision=vision, size=plain(size))


def convertible(model: str | os.PathLike[str]) -> str | Path:
    """A size, "tiny" or a checkpoint folder."""
    if isinstance(source := _parse(model), Path):
        _require_checkpoint(source)
    return source


def exportable(model: str | os.PathLike[str]) -> str | Path:
    """As `convertible`; but for a converted folder, what that folder was made from."""
    if isinstance(source := _parse(model), Path) and (source / METADATA_FILE).exists():
        return origin.of(ModelFolder.open(source), "cannot be exported", "Give the checkpoint or the size itself.")
    return convertible(model)


def _source(model: str | os.PathLike[str], precision: str | None) -> str | Path:
    """The user's own folder for this model, or else its name in the store."""
    source = _fetched_fine_tune(model, precision) or _parse(model)
    if isinstance(source, Path):
        staging.recover(source)
        return source
    variable = folder_variable(source)
    if override := os.environ.get(variable):
        return _source(_existing_folder(override, f" (from {variable})"), precision)
    local, in_home = _places(variant(source, precision))
    staging.recover(local)
    if local.is_dir() and (_is_converted(local) or checkpoint.is_checkpoint(local)):
        return local.resolve()
    staging.recover(in_home)
    return source


def _places(name: str) -> tuple[Path, Path]:
    """Where download_model.py and `d3 pull` put a model by default."""
    return Path("models", name), stored(name)


def _is_bare_name(model: object) -> TypeGuard[str]:
    return isinstance(model, str) and names.is_model_name(model) and not Path(model).exists()


def _without_suffix(model: str | os.PathLike[str], precision: str | None) -> tuple[str | os.PathLike[str], str | None]:
    if isinstance(model, str) and names.split(model)[0] in MODEL_NAMES:
        return names.split(model, precision)
    return model, precision


def _fetched_fine_tune(model: str | os.PathLike[str], precision: str | None) -> Path | None:
    if model in MODEL_NAMES or not _is_bare_name(model):
        return None
    for path in _places(names.full_name(model, precision)):
        staging.recover(path)
        if (path / METADATA_FILE).exists():
            return path.resolve()
    return None


def _parse(model: str | os.PathLike[str]) -> str | Path:
    """One of the model names, or an existing folder."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise RequestError(f"model must be one of {', '.join(MODEL_NAMES)}, or a folder, not {model!r}")
    if isinstance(model, str) and model in MODEL_NAMES:
        return model
    if isinstance(model, str) and not Path(model).expanduser().exists():
        bare = model.strip().lower().removeprefix("vllm-sr/").removeprefix("d3-")
        if Path(bare).name == bare:
            close = [name for name in MODEL_NAMES if bare and name.startswith(bare)]
            close += difflib.get_close_matches(bare, MODEL_NAMES, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ModelError(f"no model or folder is named {model!r}.{guess} The models are {', '.join(MODEL_NAMES)}.")
    return _existing_folder(model)


def _existing_folder(name: str | os.PathLike[str], origin: str = "") -> Path:
    path = Path(name).expanduser().resolve()
    if not path.exists():
        raise ModelError(f"the model folder {path}{origin} does not exist")
    if not path.is_dir():
        raise ModelError(f"{path}{origin} is a file; give the model's folder")
    return path


def _from_folder(path: Path, precision: str | None) -> ModelFolder:
    if (path / METADATA_FILE).exists():
        return _with_precision(ModelFolder.open(path), precision)
    _require_checkpoint(path)
    out = origin.place(path, precision)
    is_first_use = not (out / METADATA_FILE).exists()
    folder = _convert_once(path, precision)
    if is_first_use:
        removal.remove_superseded(out)
    return folder


def _convert_once(source: str | Path, precision: str | None) -> ModelFolder:
    out = origin.place(source, precision)
    if not (out / METADATA_FILE).exists():
        with locked(out):
            if not (out / METADATA_FILE).exists():  # another process may have finished it meanwhile
                return _make(source, out, precision or "fp32")
    try:
        return _with_precision(ModelFolder.open(out), precision)
    except ModelError as error:
        raise ModelError(f"{error}\nRun `d3 rm {shlex.quote(out.name)}` to have it made again.") from error


def _make(source: str | Path, out: Path, precision: str) -> ModelFolder:
    from d3_decide.store.remote.release import Release

    if source in SIZES and (release := Release.chosen()):
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise ModelError(f"offline mode is on (HF_HUB_OFFLINE), and {out} holds no model yet")
        return release.fetch(release.manifest(out.name), out)
    from d3_decide.store.building import build

    return build(source, out, precision, None)


def _is_converted(path: Path) -> bool:
    return (path / METADATA_FILE).exists() or (path / _EARLIER_PORT_METADATA).exists()


def _require_checkpoint(path: Path) -> None:
    if (path / METADATA_FILE).exists():
        raise ModelError(f"{path} is already converted; converting needs a size or a checkpoint folder")
    if (path / _EARLIER_PORT_METADATA).exists():
        raise ModelError(
            f"{path} was made by D3-ONNX-CPU (it has {_EARLIER_PORT_METADATA}), whose graphs d3-decide does not run. "
            "Move it out of the way, and give a size or a checkpoint folder."
        )
    if not checkpoint.is_checkpoint(path):
        raise ModelError(
            f"{path} is neither a converted model (no {METADATA_FILE}) nor a checkpoint (no model*.safetensors)"
        )
    for name in checkpoint.used_files(path):
        if fault := digests.lfs_fault(path / name):
            raise ModelError(f"{path / name} {fault}")


def _require_precision(precision: str | None) -> None:
    if precision is not None and precision not in get_args(Precision):
        raise RequestError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")


def _with_precision(folder: ModelFolder, precision: str | None) -> ModelFolder:
    if precision not in (None, own := folder.metadata.precision):
        raise ModelError(
            f"{folder.path} holds an {own} model, not {precision}. Leave the precision out, "
            "or give a size or a checkpoint folder to convert."
        )
    return folder


@contextmanager
def system_errors(model: str | os.PathLike[str]) -> Iterator[None]:
    """A full disk or a read-only folder is the user's to fix, and so is shown as a ModelError."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot prepare the model {model}: {error}") from error
