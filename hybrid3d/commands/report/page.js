// Shows the findings and the tables, and starts the page's other parts.

function showOverrides(box, overrides) {
  const line = add(box, "p");
  const code = add(line, "code", overrides);
  const button = add(line, "button", "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    // A page that is served over plain HTTP has no navigator.clipboard.
    if (navigator.clipboard) await navigator.clipboard.writeText(overrides);
    else document.execCommand("copy");
    button.textContent = "Copied";
  };
}

function showFinding(run, finding) {
  const box = add(byId("findings"), "div", "", "finding");
  add(box, "strong", finding.title);
  add(box, "p", finding.evidence);
  add(box, "p", finding.advice);
  if (finding.overrides) showOverrides(box, finding.overrides);
  if (finding.step !== null && run.samples?.steps.length) {
    const button = add(add(box, "p"), "button", `Read the samples of step ${finding.step}`);
    button.onclick = () => openSamples(run, finding.step, finding.metric);
  }
}

function showVerdict(run, index) {
  const parent = byId("findings");
  addRunName(add(parent, "h3"), index);
  add(parent, "p", run.about, "note");
  for (const finding of run.findings) showFinding(run, finding);
  if (!run.findings.length) add(parent, "p", run.summary, "summary");
  if (run.checked.length) add(parent, "p", `Checked: ${run.checked.join("; ")}.`, "note");
  if (run.unchecked.length) add(parent, "p", `Could not be checked: ${run.unchecked.join("; ")}.`, "note");
}

function showTable(id, describe) {
  if (!report[id].length) return;
  const table = byId(id);
  table.closest("section").hidden = false;
  const head = add(table, "tr");
  add(head, "th");
  report.runs.forEach((_, index) => addRunName(add(head, "th"), index));
  for (const { name, cells } of report[id]) {
    const row = add(table, "tr");
    add(row, "td", name);
    for (const cell of cells) add(row, "td", describe(cell));
  }
}

function describeScores(cell) {
  if (!cell) return "";
  const { best, last } = cell;
  return `best ${number(best.value)} at step ${best.step}, last ${number(last.value)} at step ${last.step}`;
}

report.runs.forEach(showVerdict);
showTable("scores", describeScores);
showTable("differences", String);
setUpSamples();
showCharts();
