// Attention Sweep's panel: its advice or its progress, a row for each render, the player and the chart.
import { api } from "../../scripts/api.js";
import { button, element, part, redraw } from "./elements.js";
import { isEnabled, nameOf } from "./places.js";
import { offerFor } from "./sweep_apply.js";
import { chart } from "./sweep_chart.js";
import { Player } from "./sweep_player.js";

const COLUMNS = { seconds: "seconds", speed_up: "speed-up", psnr: "PSNR", worst_psnr: "worst frame" };
const MOST_CHOSEN = 6;
const STYLE = Object.assign(element("link"), { rel: "stylesheet", href: new URL("sweep.css", import.meta.url) });
// By panel, and then by sweep. They outlast a redraw, so that a new row does not stop the video.
const players = new WeakMap();

export function drawSweep(panel, node, uses, places) {
  if (!STYLE.isConnected) document.head.append(STYLE);
  const sections = uses.map(({ place, view }) => ({
    heading: uses.length > 1 && `In ${nameOf(place.parent)}`,
    view,
    plan: planOf(place),
    offers: view.result?.sweep?.rows.map((row) => offerFor(row, view.result.sweep, place, places)),
  }));
  redraw(panel, sections, () => {
    const earlier = players.get(panel) ?? new Map();
    players.set(panel, new Map());
    const playerOf = (sweep) => {
      const player = earlier.get(sweep.video.subfolder) ?? new Player(sweep.video);
      players.get(panel).set(sweep.video.subfolder, player);
      return player;
    };
    return sections.map((section) => sectionOf(section, playerOf));
  });
}

function planOf(place) {
  if (!isEnabled(place)) return "This node is bypassed or muted, so a run sweeps no more.";
  const text = place.node.widgets.find((widget) => widget.name === "settings").value ?? "";
  const typed = text.split("\n").filter((line) => line.split("#")[0].trim()).length;
  return `A run renders your workflow ${typed ? typed + 1 : `up to ${MOST_CHOSEN + 1}`} times for this node.`;
}

function sectionOf({ heading, view: { result, whyEarlier, isRunning }, plan, offers }, playerOf) {
  const sweep = result?.sweep;
  const section = part("sweep", heading && part("heading", heading));
  if (!sweep) return element("div", section, part("summary", plan));
  section.classList.toggle("earlier", Boolean(whyEarlier));
  if (whyEarlier) section.append(part("earlier", `Earlier result: ${whyEarlier}.`));
  const stopped = `The sweep stopped after ${sweep.rows.length} of ${sweep.renders} renders.`;
  section.append(part("summary", sweep.recommended?.text ?? (isRunning ? sweep.progress : stopped)));
  if (sweep.table) section.append(copyButton(sweep.table));
  else if (isRunning) section.append(button("Cancel", () => api.interrupt(result.promptId)));
  if (whyEarlier) section.append(plan);
  if (!sweep.rows.length) return section;
  section.append(part("table", table(sweep, offers)), playerOf(sweep).show(sweep), part("chart", chart(sweep)));
  return section;
}

function table({ rows, video, recommended }, offers) {
  const columns = video.has_sound ? { ...COLUMNS, audio_snr: "sound" } : COLUMNS;
  const figure = (row, key) => (row[key] === null ? "" : key === "speed_up" ? `${row[key].toFixed(2)}x` : row[key].toFixed(1));
  const lines = rows.map((row, number) => {
    const { label, apply, whyNot } = offers[number];
    const notes = [row.error ? `Failed: ${row.error.message}` : row.ran, ...row.warnings, whyNot].filter(Boolean);
    const line = element(
      "tr",
      element("td", `${number}. ${row.label}`, ...notes.map((text) => element("small", text))),
      ...Object.keys(columns).map((key) => element("td", figure(row, key))),
      element("td", !row.error && Object.assign(button(label, apply), { disabled: !apply })),
    );
    line.classList.toggle("recommended", number === recommended?.row);
    return line;
  });
  const names = ["settings", ...Object.values(columns), ""];
  return element("table", element("tr", ...names.map((name) => element("th", name))), ...lines);
}

// navigator.clipboard needs a secure page, which a ComfyUI on another machine is not.
function copyButton(text) {
  const copy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    // Or the editor would copy the selected nodes instead.
    event.stopImmediatePropagation();
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy results"), 2000);
  };
  const made = button("Copy results", () => {
    addEventListener("copy", copy, true);
    document.execCommand("copy");
    removeEventListener("copy", copy, true);
  });
  return made;
}
