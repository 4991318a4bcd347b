"""DeepSpeed, the accelerator that it picks, and Intel's retired packages that get in the way."""

import os

from ds_xpu import activation, versions
from ds_xpu.commands.findings import Check, count, fix
from ds_xpu.launch import legacy
from ds_xpu.report.checks.blame import Symptom, known_fix
from ds_xpu.report.machine import Machine, installed_version

_RETIRED_ACCELERATOR = "intel-extension-for-deepspeed"
_FILTERS = ("env.settings", "env.affinity-mask", "env.device-selector", "env.device-order")


def imports(machine: Machine) -> Check:
    version, outcome = installed_version("deepspeed"), machine.probe("deepspeed")
    install = versions.install_command()
    if version and not versions.supports_deepspeed(version):
        summary = (
            f"ds_xpu is not tested on DeepSpeed {version}, so jobs take the slower stock step, "
            "and bf16 masters and AdamW8bit are refused."
        )
        return Check("deepspeed.import", "fail", summary, fix("Install one that it is:", install))
    if outcome.facts.get("imported"):
        return Check("deepspeed.import", "ok", f"DeepSpeed {version or 'from source'}")
    if outcome.facts.get("missing") == "deepspeed":
        advice = fix("Install it:", install)
        return Check("deepspeed.import", "fail", "DeepSpeed is not installed.", advice)
    return Symptom(
        "deepspeed.import",
        "fail",
        outcome.problem,
        known_fix(
            outcome, fix("For the whole traceback:", "python -X faulthandler -c 'import deepspeed'")
        ),
        causes=("torch.import", "torch.devices", *_FILTERS),
        suspects=("legacy.packages", "env.library-path"),
    )


def choice(machine: Machine) -> Check:
    outcome = machine.probe("deepspeed")
    facts = outcome.facts
    causes = ("deepspeed.import", *_FILTERS, "torch.devices")
    if "class" not in facts:
        advice = known_fix(outcome, fix("For the whole traceback:", "ds_report"))
        return Symptom("deepspeed.accelerator", "fail", outcome.problem, advice, causes=causes)
    if facts["ours"]:
        devices = count(facts["count"], "host device" if facts["kind"] == "host" else "XPU")
        summary = f"ds_xpu's, with {devices} and {facts['backend']}, because {facts['reason']}."
        return Check("deepspeed.accelerator", "ok", summary)

    picked = f"DeepSpeed picks its own {facts['class']}"
    if facts["kind"]:
        summary = f"{picked}: Python did not run ds_xpu's .pth file, as after pip install --target."
        advice = "Install ds_xpu into this Python's own site-packages."
        return Check("deepspeed.accelerator", "fail", summary, advice)
    summary = f"{picked}, because {facts['reason']}."
    if activation.asked_for():
        names = filter(os.environ.get, ["DS_XPU_DISABLE", "DS_ACCELERATOR"])
        advice = fix("To use ds_xpu:", f"unset {' '.join(names)}")
        return Check("deepspeed.accelerator", "fail", summary, advice)
    advice = fix("To train on the CPU instead:", "export DS_XPU_HOST_DEVICES=4")
    return Symptom("deepspeed.accelerator", "fail", summary, advice, causes=causes)


def patches(machine: Machine) -> Check:
    outcome = machine.probe("deepspeed")
    if not outcome.facts.get("ours"):
        return Check("deepspeed.patches", "skip", "They apply only with ds_xpu's accelerator.")
    if outcome.problem:
        return Check("deepspeed.patches", "warn", outcome.problem, "Upgrade ds_xpu.")
    rows = outcome.facts.get("patches", [])
    if aside := [row for row in rows if row["stood_aside"]]:
        summary = " ".join(f"{row['patch']} stands aside: {row['why']}." for row in aside)
        advice = "Upgrade ds_xpu, or install the versions that docs/activation.md lists."
        return Check("deepspeed.patches", "warn", summary, advice)
    applied = sum(row["applied"] for row in rows)
    return Check(
        "deepspeed.patches", "ok", f"{applied} of {len(rows)} apply, and none stands aside."
    )


def legacy_packages(machine: Machine) -> Check:
    packages = legacy.installed()
    faults = {
        p.distribution: f"{p.version} cannot load: {p.mismatch}" for p in packages if p.mismatch
    }
    if version := installed_version(_RETIRED_ACCELERATOR):
        faults[_RETIRED_ACCELERATOR] = f"{version} is an accelerator for an older DeepSpeed"
    if faults:
        summary = " ".join(f"{name} {fault}." for name, fault in faults.items())
        advice = fix("torch and ds_xpu have taken its place:", f"pip uninstall {' '.join(faults)}")
        return Check("legacy.packages", "warn", summary, advice)
    if packages:
        names = " and ".join(f"{package.distribution} {package.version}" for package in packages)
        return Check("legacy.packages", "ok", f"{names}, built for this torch.")
    return Check("legacy.packages", "ok", "Neither IPEX nor the oneCCL bindings are installed.")
