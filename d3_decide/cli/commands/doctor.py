"""`d3 doctor`: what this install and this machine can do, and how to repair what they cannot."""

import argparse
import os
import re
from typing import Any

from d3_decide.cli.options import add_json_option
from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.terminal import show, table

_SHORTEST_SECRET = 8  # a variable such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1 holds none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from d3_decide.doctor import software, system

    probes = software.probe_packages()
    found = [*software.findings(probes), *system.findings(probes["numpy"].get("cpu_features", ()))]
    findings = [{key: text and _without_secrets(text) for key, text in vars(finding).items()} for finding in found]
    faults = sum(finding.level == "fault" for finding in found)
    show({"faults": faults, "findings": findings}, _lines(findings, faults), as_json=args.json)
    return FAILURE if faults else SUCCESS


def _without_secrets(text: str) -> str:
    """The report gets pasted in public, and it quotes other packages' errors."""
    for name, value in os.environ.items():
        if re.search("(TOKEN|SECRET|PASSWORD|KEY)$", name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return re.sub(r"(?<=://)[^/\s]+(?=@)|\bhf_[A-Za-z0-9]{20,}", "***", text)


def _lines(findings: list[dict[str, Any]], faults: int) -> list[str]:
    rows = []
    for finding in findings:
        rows.append((finding["level"].ljust(5), finding["topic"], finding["detail"]))
        if finding["repair"]:
            rows.append(("", "", f"-> {finding['repair']}"))
    return [*table(rows, ""), f"{faults or 'No'} fault{'' if faults == 1 else 's'} found."]
