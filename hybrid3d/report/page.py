"""Writes the report as one HTML file that needs no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.report.charts import draw_charts
from hybrid3d.report.findings import findings, without_findings
from hybrid3d.report.run import Run
from hybrid3d.report.samples import as_json, pick_groups
from hybrid3d.terminal import printable

SAMPLE_BYTES = 8 * 2**20  # over all runs
# Each kind of dump, its key under `trainer`, and its share of those bytes.
DUMPS = [("training", "rollout_data_dir", 0.75), ("validation", "validation_data_dir", 0.25)]


def write_report(folders: Sequence[Path], out: Path | None) -> int:
    """Write the page for these runs, print what looks wrong in them, and return status 0."""
    runs = [Run.read(folder) for folder in folders]
    described = [_describe(run, SAMPLE_BYTES // len(runs)) for run in runs]
    data = {"runs": described, **draw_charts(runs)}
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    code = Path(__file__).with_name("page.js").read_text("utf-8")
    scripts = f'<script type="application/json" id="data">{as_json(data)}</script>'
    scripts += f"\n<script>{code}</script>"
    out = out.expanduser() if out else folders[0] / "report.html"
    try:
        out.write_text(page.replace("<!-- scripts -->", scripts), "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; see --out") from error
    for run in described:
        for text in run["findings"] or [run["without_findings"]]:
            print(printable(f"{run['name']}: {text}"))
    print(printable(f"wrote {out}"))
    return 0


def _describe(run: Run, budget: int) -> dict[str, Any]:
    groups = []
    for kind, key, share in DUMPS:
        if folder := run.dumps(key):
            groups += pick_groups(folder, kind, int(share * budget), run.rows[-1]["step"])
    return {
        "name": str(run.folder),
        "about": f"{run.config.model.path}, up to step {run.rows[-1]['step']}",
        "findings": findings(run),
        "without_findings": without_findings(run),
        "groups": groups,
    }
