// Shows the samples. The filters live in the address after "#", so they survive a reload.

const GROUPS_AT_ONCE = 10;
const FILTERS = ["run", "step", "source", "least", "most", "text", "sort"];
const IMAGE_LABEL = /\[image ([0-9a-f]{12})\]/g;
const ROLES = { environment: "tool or environment", history: "new history" };

// Each order gives a response a key, and the lowest key comes first. A group has its lowest.
const ORDERS = {
  "step": () => 0,
  "highest score": ({ score }) => (score === null ? Infinity : -score),
  "lowest score": ({ score }) => (score === null ? -Infinity : score),
  "highest advantage": ({ advantage }) => (advantage === null ? Infinity : -advantage),
  "longest": ({ tokens }) => -tokens,
  "shortest": ({ tokens }) => tokens,
};

const runsWithSamples = report.runs.filter((run) => run.samples);
const stepName = ({ kind, step }) => `${kind} step ${step}`;
let filters = {};
let waiting = [];

const chosenRun = () => runsWithSamples.find((run) => run.name === filters.run) ?? runsWithSamples[0];
const chosenOrder = () => (Object.hasOwn(ORDERS, filters.sort) ? filters.sort : "step");

function sortedBy(items, keyOf) {
  const keyed = items.map((item) => ({ item, key: keyOf(item) }));
  keyed.sort((a, b) => (a.key === b.key ? 0 : a.key - b.key));
  return keyed.map(({ item }) => item);
}

// Returns all steps, or the chosen one, or else the nearest that the page has.
function chosenSteps() {
  const { steps } = chosenRun().samples;
  if (!filters.step) return steps;
  const [kind, , step] = filters.step.split(" ");
  const ofKind = steps.filter((each) => each.kind === kind);
  return sortedBy(ofKind.length ? ofKind : steps, (each) => Math.abs(each.step - step)).slice(0, 1);
}

function hasScoreInRange(group) {
  if (!filters.least && !filters.most) return true;
  const least = Number(filters.least || -Infinity);
  const most = Number(filters.most || Infinity);
  return group.responses.some(({ score }) => score !== null && least <= score && score <= most);
}

function hasText(group) {
  if (!filters.text) return true;
  const turns = group.responses.flatMap((response) => response.turns);
  const texts = [group.input, ...turns.map((turn) => turn.content)];
  return texts.some((text) => text.toLowerCase().includes(filters.text.toLowerCase()));
}

function passesFilters(group) {
  if (filters.source && filters.source !== group.source) return false;
  return hasScoreInRange(group) && hasText(group);
}

// Shows a text, and under it the thumbnails of the images that it names.
function showText(parent, text, className = "") {
  add(parent, "pre", text, className);
  const { thumbnails } = chosenRun().samples;
  const labels = new Map([...text.matchAll(IMAGE_LABEL)].map(([label, name]) => [name, label]));
  for (const [name, label] of labels) {
    if (!Object.hasOwn(thumbnails, name)) continue;
    const src = `data:image/jpeg;base64,${thumbnails[name]}`;
    Object.assign(add(parent, "img", "", "thumbnail"), { src, alt: label, title: label });
  }
}

function showTurns(column, turns) {
  let expected = 1;
  for (const turn of turns) {
    if (turn.number > expected) add(column, "p", `${turn.number - expected} turns are left out`, "note");
    expected = turn.number + 1;
    const role = ROLES[turn.role] ?? turn.role;
    add(column, "div", turns.length > 1 ? `turn ${turn.number}: ${role}` : role, "role");
    showText(column, turn.content, turn.role in ROLES ? turn.role : "");
  }
}

function showResponse(row, response) {
  const column = add(row, "div", "", "response");
  add(column, "h3", response.score === null ? "no score" : `score ${number(response.score)}`);
  const facts = [`${count(response.tokens)} tokens`];
  if (response.finish_reason === "length") facts.push("cut off");
  if (response.failure) facts.push(`failed: ${response.failure}`);
  if (response.advantage !== null) facts.push(`advantage ${number(response.advantage)}`);
  for (const [name, value] of Object.entries(response.components)) facts.push(`${name} ${number(value)}`);
  add(column, "p", facts.join(" · "), "note");
  showTurns(column, response.turns);
}

function showGroup({ step, group }) {
  const box = add(byId("groups"), "div", "", "group");
  const heading = add(box, "p", `${stepName(step)} · ${group.source} · ground truth: ${group.truth}`, "note");
  for (const reason of group.why) add(heading, "span", reason, "why");
  add(box, "div", "prompt", "role");
  showText(box, group.input);
  const row = add(box, "div", "", "responses");
  for (const response of sortedBy(group.responses, ORDERS[chosenOrder()])) showResponse(row, response);
}

function showMore() {
  waiting.splice(0, GROUPS_AT_ONCE).forEach(showGroup);
  byId("more").hidden = !waiting.length;
}

function describeCoverage({ steps, steps_found }) {
  if (!steps.length) {
    return "No samples were found. A run keeps some unless trainer.keep_samples is false, and writes all "
      + "to trainer.rollout_data_dir and trainer.validation_data_dir.";
  }
  const kinds = Object.entries(steps_found).filter(([, found]) => found);
  const parts = kinds.map(([kind, found]) => {
    const held = steps.filter((step) => step.kind === kind).length;
    return `${count(held)} of the ${count(found)} ${kind} steps`;
  });
  return `The page holds ${parts.join(" and ")} that have samples on disk.`;
}

function describeLeftOut(steps) {
  if (!steps.length) return "";
  const groups = steps.flatMap((step) => step.groups);
  const allGroups = sum(steps.flatMap((step) => Object.values(step.groups_by_source)));
  const allResponses = sum(steps.map((step) => step.total_responses));
  const responses = sum(groups.map((group) => group.responses.length));
  const sentences = [];
  if (filters.step && filters.step !== stepName(steps[0])) {
    sentences.push(`The page has no samples of ${filters.step}; the nearest is ${stepName(steps[0])}.`);
  }
  const where = steps.length > 1 ? "these steps" : "this step";
  if (groups.length === allGroups) {
    sentences.push(`Nothing of ${where} is left out.`);
  } else {
    sentences.push(
      `Left out of ${where}: ${count(allGroups - groups.length)} of ${count(allGroups)} groups, `
        + `with ${count(allResponses - responses)} of ${count(allResponses)} responses.`,
    );
  }
  const held = new Set(groups.map((group) => group.source));
  const missing = [...sourcesOf(steps)].filter((source) => !held.has(source));
  if (missing.length) sentences.push(`There was no room for ${count(missing.length)} of the sources.`);
  return sentences.join(" ");
}

const sourcesOf = (steps) => new Set(steps.flatMap((step) => Object.keys(step.groups_by_source)));

// A choice that this run lacks stays in the list, so that it survives a change of run.
function fillChoices(id, names) {
  const options = [new Option("all", ""), ...[...names].map((name) => new Option(name, name))];
  if (filters[id] && !names.has(filters[id])) options.push(new Option(filters[id], filters[id]));
  byId(id).replaceChildren(...options);
  byId(id).value = filters[id];
}

function showControls() {
  const { steps } = chosenRun().samples;
  fillChoices("step", new Set(steps.map(stepName)));
  fillChoices("source", sourcesOf(steps));
  byId("run").value = chosenRun().name;
  byId("sort").value = chosenOrder();
  for (const id of ["least", "most", "text"]) {
    if (byId(id).value !== filters[id]) byId(id).value = filters[id];
  }
}

function showSamples() {
  showControls();
  const steps = chosenSteps();
  const held = steps.flatMap((step) => step.groups.map((group) => ({ step, group })));
  const passing = held.filter(({ group }) => passesFilters(group));
  waiting = sortedBy(passing, ({ group }) => Math.min(...group.responses.map(ORDERS[chosenOrder()])));
  byId("coverage").textContent = describeCoverage(chosenRun().samples);
  byId("count").textContent = held.length ? `${count(passing.length)} of ${count(held.length)} groups` : "";
  byId("left-out").textContent = describeLeftOut(steps);
  byId("groups").replaceChildren();
  showMore();
}

function readFilters() {
  const saved = new URLSearchParams(location.hash.slice(1));
  filters = Object.fromEntries(FILTERS.map((id) => [id, saved.get(id) ?? ""]));
  showSamples();
}

function changeFilters(changes) {
  Object.assign(filters, changes);
  const chosen = Object.entries(filters).filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  showSamples();
}

function openSamples(run, step, metric) {
  if (!run.samples) return;
  const kind = /^val[-/]|^timing_s\/testing$/.test(metric ?? "") ? "validation" : "training";
  changeFilters({ run: run.name, step: stepName({ kind, step }) });
  byId("samples").scrollIntoView();
}

function setUpSamples() {
  if (!runsWithSamples.length) {
    byId("samples").remove();
    byId("click-hint").remove();
    return;
  }
  byId("run").append(...runsWithSamples.map(({ name }) => new Option(name, name)));
  byId("sort").append(...Object.keys(ORDERS).map((name) => new Option(name, name)));
  for (const id of FILTERS) byId(id).oninput = () => changeFilters({ [id]: byId(id).value });
  byId("more").onclick = showMore;
  window.onhashchange = readFilters;
  readFilters();
}
