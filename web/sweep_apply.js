// Applies a sweep's row to every patch that it reached, and bypasses the sweep, as one step that undo takes back.
import { COMPARE, PATCH, REPORT, SWEEP, isEnabled, linkTo, nameOf, placeOf } from "./places.js";
import { set, undoable, widgetOf } from "./recommendation.js";
import { addBeside, copyLink } from "./rewiring.js";
import { machine } from "./server.js";

const BYPASS = 4;
// A bypassed patch would get the default mode.
const EXACT = { mode: "dense", forecast: 0 };

// Returns the row's button, as {label, apply, whyNot}.
export function offerFor(row, sweep, own, places) {
  const settings = row.settings ?? (machine.default?.mode ? EXACT : null);
  const placeAt = (id) => places.find((place) => place.id === id);
  const inputs = sweep.default_mode_inputs.map(([id, name]) => ({ place: placeAt(id), name }));
  const patches = sweep.patches.map(placeAt);
  if (patches.some((place) => place?.node.comfyClass !== PATCH) || !inputs.every(feedOf)) {
    return { label: "Apply", whyNot: "A node that this sweep ran is no longer in the workflow." };
  }
  const currentPatches = () => [...patches, ...inputs.map(patchBefore)];
  for (const patch of currentPatches().filter(Boolean)) {
    const linked = Object.keys(settings ?? {}).find((name) => !widgetOf(patch, name));
    if (linked) return { label: "Apply", whyNot: `${nameOf(patch)} gets its ${linked} from another node.` };
  }
  const hasThem = (patch) =>
    settings
      ? patch?.node.mode === LiteGraph.ALWAYS && Object.entries(settings).every(([name, x]) => widgetOf(patch, name).value === x)
      : !patch || patch.node.mode === BYPASS;
  if (!isEnabled(own) && currentPatches().every(hasThem)) return { label: "Applied" };

  const apply = () => {
    // The default mode's patches are in no workflow, so they become nodes.
    for (const input of inputs) if (settings && !patchBefore(input)) addPatch(input, sweep.default_mode);
    for (const patch of currentPatches().filter(Boolean)) {
      patch.node.mode = settings ? LiteGraph.ALWAYS : BYPASS;
      for (const [name, value] of Object.entries(settings ?? {})) set(widgetOf(patch, name), value);
    }
    // Or the next run would have no output. A bypassed sweep hands its images on.
    const needsPreview = !places.some(showsResult) && !own.node.outputs[0].links?.length;
    if (needsPreview) own.node.connect(0, addBeside(own.node, "PreviewImage", []), 0);
    own.node.mode = BYPASS;
  };
  // By a double click's second half, another row may lie under the pointer.
  return { label: "Apply", apply: (click) => click.detail < 2 && undoable(apply)() };
}

function feedOf({ place, name }) {
  const input = place?.node.inputs.find((each) => each.name === name);
  return input && linkTo(place.node, input);
}

function patchBefore(input) {
  const source = input.place.node.graph.getNodeById(feedOf(input).origin_id);
  return source?.comfyClass === PATCH ? placeOf(source, input.place.parent) : null;
}

function addPatch(input, mode) {
  const feed = feedOf(input);
  const patch = addBeside(input.place.node, PATCH, [["mode", mode]]);
  copyLink(feed, patch, 0);
  patch.connect(0, input.place.node, feed.target_slot);
}

function showsResult(place) {
  return place.node.constructor.nodeData?.output_node && ![SWEEP, REPORT, COMPARE].includes(place.node.comfyClass) && isEnabled(place);
}
