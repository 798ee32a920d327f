// What each of the pack's nodes shows beneath its inputs.
import { comparisonParts } from "./comparison.js";
import { element, part, redraw } from "./elements.js";
import { COMPARE, LOADER, PATCH, RAYLIGHT, REPORT, inputOf, isEnabled, linkTo, nameOf } from "./places.js";
import { offersFor } from "./recommendation.js";
import { machine } from "./server.js";
import { headlineOf, warningsOf } from "./views.js";

const NOT_RUN = "Not run yet.";
const PASSED_OVER = "The last run did not use this patch: ComfyUI had the result already, or no sampler is wired to it.";
const SWEPT = "Attention Sweep ran its own settings in this patch's place, and shows what each saved.";
// These have a result only when something is wrong.
const ALL_WELL = {
  [LOADER]: "Loading saves no time: an Attention Patch does that.",
  [RAYLIGHT]: "The time saved is not measured in raylight's workers. ComfyUI's console says what ran, and what to do.",
};
const PART_NAMES = { [PATCH]: "ran", [LOADER]: "loaded", [REPORT]: "report", [COMPARE]: "comparison", [RAYLIGHT]: "raylight" };

// `uses` are the node's places, each with its view.
export function drawPanel(panel, node, uses, places) {
  const sections = uses.map(({ place, view }) => ({
    heading: uses.length > 1 && `In ${nameOf(place.parent)}`,
    view,
    insteadOfPatch: node.comfyClass === PATCH && !isEnabled(place) && machine.default?.mode,
    offers: view.result?.comparison && offersFor(view.result.comparison.recommended.settings, place, places),
  }));
  const card = node.comfyClass === PATCH && { ...machine.card, forecast: node.mode === LiteGraph.ALWAYS && forecastFor(node) };
  redraw(panel, [sections, card], () => [
    ...sections.map((section) => sectionOf(node.comfyClass, section)),
    card && badge(card),
    card && part("forecast", card.forecast),
  ]);
}

function sectionOf(kind, { heading, view, insteadOfPatch, offers }) {
  const section = part(PART_NAMES[kind], heading && part("heading", heading));
  const { result, whyEarlier } = view;
  if (insteadOfPatch) {
    const instead = `With this patch off, the default mode, ${insteadOfPatch}, runs in its place, unless the model has another patch.`;
    section.append(part("summary", `${instead} For exact attention, turn it on in mode dense.`));
  } else if (kind in ALL_WELL && (!result || whyEarlier || !headlineOf({ result }))) {
    section.append(part("note", (!whyEarlier && result?.note) || ALL_WELL[kind]));
  } else if (!result) {
    section.append(part("summary", kind !== PATCH || !view.wasPassedOver ? NOT_RUN : view.wasSwept ? SWEPT : PASSED_OVER));
  } else {
    section.classList.toggle("earlier", Boolean(whyEarlier));
    if (whyEarlier) section.append(part("earlier", `Earlier result: ${whyEarlier}.`));
    section.append(...(result.comparison ? comparisonParts(result, offers) : reportParts(view)));
  }
  return section;
}

function reportParts(view) {
  const { result } = view;
  const summary = part("summary", headlineOf(view) || "The run did not finish.");
  summary.classList.toggle("alarm", Boolean(result.error || result.report?.not_finite || result.warnings?.includes(summary.textContent)));
  return [summary, warningList(warningsOf(result)), part("kernels", (result.report?.lines ?? []).join("\n"))];
}

function warningList(warnings) {
  return part("warnings", ...warnings.map((text) => element("p", text)));
}

function badge({ label, family }) {
  const made = part("badge", label);
  made.dataset.family = family ?? "";
  return made;
}

function forecastFor(patch) {
  const mode = patch.widgets.find((widget) => widget.name === "mode");
  // A linked mode is not known until the run.
  return linkTo(patch, inputOf(patch, mode)) ? "" : machine.modes[mode.value];
}
