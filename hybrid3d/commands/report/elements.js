// Holds the page's data, and what all its parts share. Users' text is only ever set as textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const severalRuns = report.runs.length > 1;
const COLOURS = [
  "#1f77b4", "#e8710a", "#2ca02c", "#9467bd", "#8c564b",
  "#e377c2", "#17becf", "#7f7f7f", "#bcbd22", "#1c2430",
];

const colourOf = (index) => COLOURS[index % COLOURS.length];
const count = (value) => value.toLocaleString("en-US");
const sum = (values) => values.reduce((total, value) => total + value, 0);

// JSON has no NaN, so null stands for any value that is not finite.
function number(value) {
  if (value === null) return "NaN";
  const isLongWhole = Math.abs(value) >= 1e4 && Math.abs(value) < 1e9;
  return String(isLongWhole ? Math.round(value) : +Number(value).toPrecision(4));
}

function add(parent, tag, text = "", className = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text, className });
  return parent.appendChild(element);
}

function addRunName(parent, index) {
  if (severalRuns) add(parent, "span", "", "dot").style.background = colourOf(index);
  add(parent, "span", report.runs[index].name);
}
