// Fills the report's page from its data. Text from users and models is only ever set as textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const GROUPS_AT_ONCE = 10;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const runName = (run, index) => (report.runs.length > 1 ? `Run ${index + 1}: ` : "") + run.name;
const number = (value) => (typeof value === "number" ? String(+value.toPrecision(4)) : String(value ?? "none"));

function showFindings() {
  report.runs.forEach((run, index) => {
    add(byId("findings"), "h3", runName(run, index));
    add(byId("findings"), "p", run.about, "note");
    for (const text of run.findings) add(byId("findings"), "p", text, "finding");
    if (!run.findings.length) add(byId("findings"), "p", run.without_findings, "healthy");
  });
}

// A chart is an image, in which no script can run.
function showCharts(section) {
  for (const { title, svg } of report[section]) {
    const cell = add(byId(section), "div");
    add(cell, "h3", title);
    Object.assign(add(cell, "img", "", "chart"), { alt: title, src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
  }
}

function showGroup(group) {
  const box = add(byId("groups"), "div", "", "group");
  add(box, "p", `${stepName(group)} · ${group.source} · ground truth: ${group.truth}`, "note");
  add(box, "pre", group.input);
  const row = add(box, "div", "", "responses");
  for (const response of group.responses) {
    const column = add(row, "div", "", "response");
    add(column, "h3", `score ${number(response.score)}`);
    const facts = [
      `${response.tokens} tokens`,
      response.finish_reason === "length" && "cut off",
      response.segment && `segment ${response.segment + 1} of the episode before`,
      response.failure && `failed: ${response.failure}`,
      response.advantage !== null && `advantage ${number(response.advantage)}`,
      ...Object.entries(response.components).map(([name, value]) => `${name} ${number(value)}`),
    ];
    add(column, "p", facts.filter(Boolean).join(" · "), "note");
    for (const [role, text] of response.turns) add(column, "pre", text, role === "assistant" ? "" : "environment");
  }
}

const stepName = (group) => `${group.kind} step ${group.step}`;
const groupsOfRun = () => report.runs[byId("run").selectedIndex].groups;
let waiting = [];

function showMore() {
  waiting.splice(0, GROUPS_AT_ONCE).forEach(showGroup);
  byId("more").hidden = !waiting.length;
}

function filterGroups() {
  const chosen = (id, name) => byId(id).selectedIndex === 0 || byId(id).value === name;
  const [least, most] = ["least", "most"].map((id) => byId(id).valueAsNumber);
  const unbounded = Number.isNaN(least) && Number.isNaN(most);
  const inRange = ({ score }) => unbounded || (score !== null && !(score < least) && !(score > most));
  waiting = groupsOfRun().filter(
    (group) => chosen("step", stepName(group)) && chosen("source", group.source) && group.responses.some(inRange),
  );
  byId("count").textContent = groupsOfRun().length
    ? `${waiting.length} of ${groupsOfRun().length} groups`
    : "No samples were found. A run writes them if trainer.rollout_data_dir or trainer.validation_data_dir is set.";
  byId("groups").replaceChildren();
  showMore();
}

function chooseRun() {
  for (const [id, name] of [["step", stepName], ["source", (group) => group.source]]) {
    const names = ["all", ...new Set(groupsOfRun().map(name))];
    byId(id).replaceChildren(...names.map((text) => new Option(text, text)));
  }
  filterGroups();
}

showFindings();
["curves", "costs"].forEach(showCharts);
byId("run").append(...report.runs.map((run, index) => new Option(runName(run, index))));
byId("run").onchange = chooseRun;
for (const id of ["step", "source", "least", "most"]) byId(id).oninput = filterGroups;
byId("more").onclick = showMore;
chooseRun();
