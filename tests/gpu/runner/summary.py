"""What is printed at the end: the output behind each failure, and the table."""

from collections.abc import Sequence

from runner.step import Row, Verdict

EVIDENCE_CHARACTERS = 7000
"""For all failures together."""


def evidence(rows: Sequence[Row]) -> str:
    failed = [row for row in rows if row.verdict is Verdict.FAILED and row.evidence]
    share = EVIDENCE_CHARACTERS // max(len(failed), 1)
    return "".join(f"\n--- {row.name} ---\n{row.evidence[-share:].rstrip()}\n" for row in failed)


def table(rows: Sequence[Row], seconds: float) -> str:
    width = max(len(row.name) for row in rows)
    lines = [f"{row.name:{width}}  {row.verdict.value:6}  {row.text}" for row in rows]
    failed, met, missed = (
        sum(row.verdict is verdict for row in rows)
        for verdict in (Verdict.FAILED, Verdict.MET, Verdict.MISSED)
    )
    total = f"Failed checks: {failed}. Speed targets met: {met} of {met + missed}."
    return "\n".join([*lines, f"{total} Time: {seconds:.0f} s."])
