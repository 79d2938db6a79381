"""What a validation found, and its JSON and JUnit forms."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_act_kernels import files

from ..documents import printable, read_versioned_json, to_json
from .verdicts import Verdict, Witness

FORMAT, VERSION = "onnx-act report", 1
PASS, FAIL, UNPROVEN, SKIPPED = "pass", "fail", "unproven", "skipped"
OVERFLOW = "a step of the graph leaves the range"


@dataclass(frozen=True)
class Check:
    subject: str
    """The model, bundle or built-in suite."""
    name: str
    """The kernel, node or tensor."""
    runner: str
    inputs: str
    status: str
    elements: int = 0
    worst_ulp: float | None = None
    bound: float | None = None
    witness: Witness | None = None
    message: str = ""

    @classmethod
    def of(cls, subject: str, name: str, runner: str, inputs: str, verdict: Verdict, cause: str = "") -> Check:
        status, message = (PASS, "") if verdict.elements else (UNPROVEN, "saw no values, or only NaN")
        if math.isfinite(verdict.overflows_at):
            message = f"{OVERFLOW} at x = {verdict.overflows_at:.6g}, where the exact result is finite"
        if not verdict.ok:
            status, message = FAIL, cause or _explain(verdict)
        figures = (verdict.elements, verdict.worst_ulp, verdict.bound, verdict.witness)
        return cls(subject, name, runner, inputs, status, *figures, message)

    def describe(self) -> str:
        lines = [f"{self.status.upper()} {self.subject}: {self.name} ({self.runner}, {self.inputs}): {self.message}"]
        if witness := self.witness if self.status == FAIL else None:
            given = "".join(f", {name} = {value:.9g}" for name, value in witness.inputs.items())
            values = f"expected {witness.expected:.9g}, got {witness.actual:.9g}"
            lines.append(f"  {witness.output}{list(witness.position)}{given}: {values}")
        return "\n".join(map(printable, lines))


@dataclass
class Report:
    checks: list[Check] = field(default_factory=list)
    seed: int = 0

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if check.status in (FAIL, UNPROVEN)]

    @property
    def ok(self) -> bool:
        """True only if something was checked and nothing failed or was left unproven."""
        return not self.problems and any(check.status == PASS for check in self.checks)

    def summary(self, most: int = 5) -> str:
        """The first few problems, and one line of totals."""
        lines = [check.describe() for check in self.problems[:most]]
        overflows = [check for check in self.checks if check.status == PASS and check.message.startswith(OVERFLOW)]
        lines += [printable(f"NOTE {check.name}: {check.message}") for check in overflows[:1]]
        counts = {status: sum(c.status == status for c in self.checks) for status in (PASS, FAIL, UNPROVEN, SKIPPED)}
        totals = ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "nothing was checked"
        return "\n".join([*lines, f"OK: {totals}" if self.ok else f"NOT OK: {totals}; replay with --seed {self.seed}"])

    def write_json(self, path: str | os.PathLike) -> None:
        checks = [vars(check) | {"witness": check.witness and check.witness._asdict()} for check in self.checks]
        files.write(
            path, to_json({"format": FORMAT, "version": VERSION, "ok": self.ok, "seed": self.seed, "checks": checks})
        )

    @classmethod
    def read_json(cls, path: str | os.PathLike) -> Report:
        document = read_versioned_json(Path(path), FORMAT, VERSION)
        return cls([_check_from_json(check) for check in document["checks"]], document["seed"])

    def write_junit(self, path: str | os.PathLike) -> None:
        from xml.etree import ElementTree

        root, suites = ElementTree.Element("testsuites", name="onnx-act"), {}
        for check in self.checks:
            if check.subject not in suites:
                suites[check.subject] = ElementTree.SubElement(root, "testsuite", name=printable(check.subject))
            name = printable(f"{check.name} ({check.runner}, {check.inputs})")
            case = ElementTree.SubElement(
                suites[check.subject], "testcase", classname=printable(check.subject), name=name
            )
            if check.status != PASS:
                tag = "skipped" if check.status == SKIPPED else "failure"
                ElementTree.SubElement(case, tag, message=printable(check.message)).text = check.describe()
        for element in (root, *suites.values()):
            for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
                element.set(attribute, str(len(element.findall(f".//{tag}"))))
        ElementTree.indent(root)
        files.write(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _check_from_json(fields: dict[str, Any]) -> Check:
    if stored := fields["witness"]:
        inputs = {name: float(value) for name, value in stored["inputs"].items()}
        values = float(stored["expected"]), float(stored["actual"])
        fields["witness"] = Witness(stored["output"], tuple(stored["position"]), inputs, *values)
    fields |= {name: float(fields[name]) for name in ("worst_ulp", "bound") if fields[name] is not None}
    return Check(**fields)


def _explain(verdict: Verdict) -> str:
    if verdict.witness is None:
        return "the output has the wrong shape or type"
    if math.isinf(verdict.worst_ulp):
        return "a NaN, an infinity or the sign of a zero differs; no tolerance would pass"
    needed = math.ceil(verdict.worst_ulp * 100) / 100
    is_sum = not verdict.witness.inputs
    advice = "" if is_sum else f"; --max-ulp {needed:.12g} would pass"
    return f"{verdict.worst_ulp:.3g} ULP against a bound of {verdict.bound:.3g}{advice}"
