"""Fetching a pinned checkpoint into the Hugging Face cache. Only data files are fetched, never code."""

import os
import time
from pathlib import Path

from d3_decide.errors import PIP, ModelError, missing_extra
from d3_decide.messages import STAND_IN, say
from d3_decide.store import checkpoint, digests
from d3_decide.store.local.places import readable_size, require_space
from d3_decide.store.published import ExpectedFile, Pin
from d3_decide.store.remote import transfer


def fetch(pin: Pin, out: Path, precision: str, *, is_fp32_needed: bool) -> Path:
    """The verified checkpoint's folder. `out` is where it will be converted to, which must have room too."""
    # With telemetry on, huggingface_hub makes a request of its own and describes this machine in its headers.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import constants
    except ImportError as error:
        raise missing_extra("convert", f"Downloading {pin.repo_id}") from error

    cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    missing = [name for name in pin.files if _cached(pin, name) is None]
    download_bytes = sum(map(pin.estimate_file_bytes, missing))
    if missing:
        _require_online(pin, f"{cache} lacks {'it' if len(missing) == len(pin.files) else ', '.join(missing)}")
        say(f"Downloading {pin.repo_id} at {pin.revision[:8]} ({readable_size(download_bytes)}) to {cache}.")
    else:
        say(f"Verifying the copy of {pin.repo_id} at {pin.revision[:8]} in {cache}.")
    kept, peak = pin.converted_bytes(precision), pin.converted_bytes("fp32" if is_fp32_needed else precision)
    for_a_while = f"; {readable_size(peak)} while it is checked against fp32" if peak > kept else ""
    say(f"It is converted once, into {out} (about {readable_size(kept)}{for_a_while}).")
    require_space({cache: download_bytes, out: peak})

    folder = _obtain(pin, checkpoint.MANIFEST, pin.files[checkpoint.MANIFEST]).parent
    listed = checkpoint.listed_files(folder)
    licences = {name: listed[name] for name in checkpoint.LICENCE_FILES if name in listed}
    by_size = {name: pin.files[name] for name in sorted(pin.files, key=pin.estimate_file_bytes)}
    for name, expected in (licences | by_size).items():
        _obtain(pin, name, expected)
    return folder


def _obtain(pin: Pin, name: str, expected: ExpectedFile) -> Path:
    if path := _cached(pin, name):
        if (fault := digests.fault(path, expected)) is None:
            return path
        _require_online(pin, f"the cached {path} {fault}")
        say(f"The cached {path} {fault}. Fetching it again.")
        _discard(path)
    path = _download(pin, name)
    if fault := digests.fault(path, expected):
        _discard(path)
        raise _refusal(pin, f"the {name} that arrived {fault}. It was discarded")
    return path


def _cached(pin: Pin, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(pin.repo_id, name, revision=pin.revision)
    return Path(found) if isinstance(found, str) else None


def _download(pin: Pin, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    _require_online(pin, f"the cache lacks {name}")
    pauses = list(transfer.PAUSES)
    while True:
        try:
            # Forced, or a damaged blob that is still in the cache would be linked again unread. A forced download also
            # gives up after one try at an unreachable server, where a plain one retries for minutes.
            return Path(hf_hub_download(pin.repo_id, name, revision=pin.revision, force_download=True))
        except Exception as error:  # the HTTP library and Xet raise their own types, which differ between releases
            reason, may_pass = _diagnose(error)
            if not (may_pass and pauses):
                raise _refusal(pin, f"{name}: {reason}") from error
            say(f"{name}: {reason}. Trying again in {pauses[0]:g} s.")
            time.sleep(pauses.pop(0))


def _discard(path: Path) -> None:
    """Remove a cached file, and the blob that it links to, so that no other program trusts it."""
    if path.is_symlink() and path.readlink().parent.name == "blobs":
        (path.parent / path.readlink()).unlink(missing_ok=True)
    path.unlink()


def _require_online(pin: Pin, need: str) -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise _refusal(pin, f"offline mode is on (HF_HUB_OFFLINE), and {need}")


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """One line from the chain of causes, and whether the fault may pass. It quotes no URL, as those are signed."""
    from huggingface_hub import constants

    server = constants.ENDPOINT.rpartition("@")[2]
    while True:
        if (response := getattr(error, "response", None)) is not None:
            status = response.status_code
            return f"{server} answered {status} {response.reason_phrase}", status in (408, 429) or status >= 500
        if isinstance(error, ImportError) and "socksio" in str(error):
            # The error's own advice names httpx, even where huggingface_hub runs on httpx2. Both use socksio.
            return f"a SOCKS proxy is set, which needs one more package: run `{PIP} install socksio`", False
        if isinstance(error, OverflowError):
            return "HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT is too large; set it to 86400 or less", False
        if error.__cause__ is None:
            first_line = str(error).partition("\n")[0].partition("?")[0]
            return f"{type(error).__name__} while fetching from {server}: {first_line}", False
        error = error.__cause__


def _refusal(pin: Pin, reason: str) -> ModelError:
    folder = pin.model_name
    return ModelError(
        f"cannot download {pin.repo_id}: {reason.rstrip('.')}.\n"
        "Try again (finished files are kept), or fetch it where the Hub can be reached:\n"
        f"  hf download {pin.repo_id} --revision {pin.revision} --local-dir {folder}\n"
        f"and pass that folder with --model-dir {folder}.\n"
        f"To try the install offline, use --model tiny (a random {STAND_IN})."
    )
