// Shows, over the canvas, what has no panel in sight: the default mode, and nodes that are collapsed or in a subgraph.
import { app } from "../../scripts/app.js";
import { button, element, redraw } from "./elements.js";
import { COMPARE, LOADER, PATCH, RAYLIGHT, isEnabled, isSampler, nameOf } from "./places.js";
import { machine } from "./server.js";
import { DEFAULT_MODE, headlineOf, warningsOf } from "./views.js";

const box = Object.assign(element("div"), { className: "attention-patch-notices", role: "status" });
const dismissed = new Set();

// `hasRun` says whether this workflow has been queued since it was opened.
export function drawNotices(places, viewOf, hasRun) {
  const hidden = places.filter(({ node }) => [PATCH, LOADER, COMPARE, RAYLIGHT].includes(node.comfyClass) && isOutOfSight(node));
  const notices = [
    !hasRun && ofOrigin(app.graph.extra?.attention_patch),
    ...hidden.map((place) => ofResult(nameOf(place), viewOf(place))),
    ofDefaultMode(places, viewOf(DEFAULT_MODE)),
  ].filter((notice) => notice && !dismissed.has(keyOf(notice)));
  if (!box.isConnected) document.body.append(box);
  redraw(box, notices, () => notices.map(draw));
}

function isOutOfSight(node) {
  return node.graph !== app.canvas.graph || node.flags.collapsed;
}

function ofResult(title, view) {
  const { result, whyEarlier } = view;
  if (!result || whyEarlier) return null;
  const lines = [headlineOf(view), ...warningsOf(result)].filter(Boolean);
  const isAlarming = result.error || result.warnings?.length;
  return lines.length && { title, lines, alarm: isAlarming ? [result.promptId, result.warnings] : undefined };
}

function ofDefaultMode(places, view) {
  const { mode, source, error } = machine.default ?? {};
  if (error) return { title: "Attention Patch's default mode", lines: [error], alarm: error };
  if (!mode) return null;
  const title = `Attention Patch's default mode, ${mode}`;
  const hasPatch = places.some((place) => place.node.comfyClass === PATCH && isEnabled(place));
  const standing = `A model whose Attention Patch is missing or bypassed runs in this mode. It comes from ${source}.`;
  return ofResult(title, view) || (!hasPatch && places.some(isSampler) && { title, lines: [standing] });
}

// What nodes/reporting/metadata.py wrote into an output. Anyone may have edited it.
function ofOrigin(notes) {
  const lines = Object.values(notes ?? {}).flatMap((note) =>
    Object.entries(note?.samplers ?? {}).map(([id, made]) => {
      const mode = `${note.default_mode ? "the default mode" : "mode"} ${made?.mode}`;
      const forecast = made?.forecast_steps ? `, with ${made.forecast_steps} steps forecast` : "";
      return `Sampler #${id} ran in ${mode}${forecast}: ${[made?.kernels].flat().join(", ") || "no call reached the patch"}.`;
    }),
  );
  return lines.length && { title: "The file that this workflow came from", lines, topic: lines };
}

// Plain news stays dismissed for later runs too, and a warning only for its own.
function keyOf({ title, alarm, topic }) {
  return JSON.stringify([title, alarm, topic]);
}

function draw(notice) {
  const close = button("Dismiss", () => dismissed.add(keyOf(notice)));
  const made = element("div", close, element("strong", notice.title), ...notice.lines.map((text) => element("p", text)));
  made.classList.toggle("alarm", Boolean(notice.alarm));
  return made;
}
