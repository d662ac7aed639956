"""Making a model folder: convert, check, and for int8 convert again with more in float until the answers are near."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder
from d3_decide.messages import say, warn
from d3_decide.metadata import Check, Metadata
from d3_decide.store import checkpoint, conversion
from d3_decide.store.checks import self_check
from d3_decide.store.checks.fidelity import Baseline, Fidelity
from d3_decide.store.checks.self_check import Outcome
from d3_decide.store.conversion import Job
from d3_decide.store.local import staging


@dataclass(frozen=True)
class _Attempt:
    float_projections: tuple[str, ...]
    outcome: Outcome  # on the test vectors
    fidelity: Fidelity | None


def build(source: str | Path, out: Path, precision: str, seq_lens: Sequence[int] | None, **choices: Any) -> ModelFolder:
    """Convert a size, "tiny" or a checkpoint folder into `out`, whose lock the caller holds."""
    with conversion.started(source, out, precision, seq_lens, **choices) as job:
        say(f"Converting {source}{'' if precision == 'fp32' else f' to {precision}'}.")
        return staging.install(converted_and_checked(job), out)


def converted_and_checked(job: Job) -> ModelFolder:
    """Staged, with the source and the checks' outcome in its metadata."""
    if job.precision != "fp32" and (job.pin or job.is_calibrated):
        staged, attempt = _near_fp32(job)
        outcome, fidelity = attempt.outcome, attempt.fidelity
    else:
        (staged, outcome), fidelity = _self_checked(job), None
    _report(job, staged.metadata, outcome, fidelity)
    check = outcome.record() if job.pin else Check()
    return staged.amended(source=job.made_from, check=replace(check, drift=fidelity.record if fidelity else None))


def _self_checked(job: Job, existing: ModelFolder | None = None) -> tuple[ModelFolder, Outcome]:
    folder = existing or job.convert()
    outcome = self_check.run(folder, job.pin.size) if job.pin else Outcome("")
    if outcome.text_faults:
        raise _refusal(f"the self-check of {outcome.model_name} failed", outcome, job, _hint(job))
    return folder, outcome


def _near_fp32(job: Job) -> tuple[ModelFolder, _Attempt]:
    """The fastest conversion that passes every check; failing that, the best of those tried."""
    if job.is_calibrated:
        say(f"Calibrating and checking int8 takes about {job.calibration_time()}, once.")
    say(f"Asking the built-in requests in fp32 first, from {job.twin.path if job.twin else 'a temporary conversion'}.")
    fp32, in_fp32 = _self_checked(replace(job, precision="fp32", seq_lens=()), job.twin)
    baseline = Baseline.of(fp32, with_images=job.vision and not in_fp32.image_faults) if job.is_calibrated else None
    decoder_steps, tower_steps = job.float_steps()
    attempts: list[_Attempt] = []
    while True:
        folder = job.convert(step := decoder_steps[0] + tower_steps[0], baseline)
        outcome = self_check.run(folder, job.pin.size, in_fp32) if job.pin else in_fp32
        on_text, on_pictures = list(outcome.text_faults), [] if in_fp32.image_faults else list(outcome.image_faults)
        fidelity = baseline.compare(folder, with_images=not outcome.image_faults) if baseline and not on_text else None
        attempts.append(_Attempt(step, outcome, fidelity))
        if fidelity:
            on_text, on_pictures = fidelity.faults("text"), on_pictures + fidelity.faults("pictures")
        # For pictures the tower's steps come before the decoder's, as they leave text as fast as it was.
        remedies = ((on_text, decoder_steps), (on_pictures, tower_steps), (on_pictures, decoder_steps))
        if not (left := [(faults, steps) for faults, steps in remedies if faults and len(steps) > 1]):
            break
        faults, steps = left[0]
        del steps[0]
        say(f"Too far from fp32: {faults[0]}. Converting again with more projections in float.")
    best = _best(attempts, job)
    return folder if best is attempts[-1] else job.convert(best.float_projections, baseline), best


def _best(attempts: Sequence[_Attempt], job: Job) -> _Attempt:
    """Drift alone refuses nothing, but the test vectors do."""
    if not (usable := [attempt for attempt in attempts if not attempt.outcome.text_faults]):
        outcome, advice = attempts[-1].outcome, _hint(job, otherwise="Use fp32, which passed.")
        raise _refusal(
            f"in {job.precision}, {outcome.model_name} is too far from its fp32 answers", outcome, job, advice
        )
    with_images = [attempt for attempt in usable if not attempt.outcome.image_faults]
    # The earliest is the fastest, and wins among those whose drift is within the limit.
    return min(with_images or usable, key=lambda attempt: attempt.fidelity.excess if attempt.fidelity else 0)


def _report(job: Job, metadata: Metadata, outcome: Outcome, fidelity: Fidelity | None) -> None:
    if outcome.image_faults:
        consequence = f"The model is saved, and refuses images and videos. {_hint(job)}"
        warn(f"Self-check passed for text only; {outcome.record().vision_fault}. {consequence}")
    elif job.pin and job.precision == "fp32":
        say(f"Self-check passed: the token ids and answers are those published for {outcome.model_name}.")
    elif job.pin:
        say(f"Self-check passed: the answers are within {max(outcome.largest_gaps.values()):.2g} of those in fp32.")
    elif not metadata.stand_in:
        say("This is not a published size, so it counts as a fine-tune and is unchecked against published answers.")
    if fidelity and (faults := fidelity.faults("text", "pictures")):
        warn(f"Drift from fp32: {fidelity.record}. Where it matters, use fp32: {'; '.join(faults)}.")
    elif fidelity:
        say(f"Drift from fp32: {fidelity.record}.")
    elif job.is_calibrated:
        warn("Drift from fp32 could not be measured, as the model answered no built-in question.")


def _refusal(headline: str, outcome: Outcome, job: Job, advice: str) -> ModelError:
    faults = "\n  ".join([f"{headline}:", *outcome.text_faults])
    return ModelError(f"{faults}\nNo model was saved; the checkpoint is kept in {job.checkpoint}. {advice}")


def _hint(job: Job, otherwise: str = "Please report this.") -> str:
    changed = checkpoint.settings_that_differ(job.checkpoint, job.pin) if job.pin else []
    return f"These files are not the published ones: {', '.join(changed)}." if changed else otherwise
