// Applies Attention Compare's recommendation to a patch, as one step that undo takes back.
import { app } from "../../scripts/app.js";
import { COMPARE, PATCH, inputOf, linkTo, nameOf } from "./places.js";

const BYPASS = 4;
const GAP = 80;

// Returns the buttons, as {label, apply}. `settings` is null where no patch is best.
export function offersFor(settings, compare, places) {
  const patches = places.filter(({ node }) => node.comfyClass === PATCH);
  if (patches.length) return patches.map((patch) => (settings ? offerToSet : offerToBypass)(patch, settings));
  if (!settings || !linkTo(compare.node, compare.node.inputs[0])) return [];
  return [{ label: "Add an Attention Patch with these settings", apply: undoable(() => addPatch(compare.node, settings)) }];
}

function offerToSet(patch, settings) {
  const changes = Object.entries(settings).map(([name, value]) => ({ name, value, widget: widgetOf(patch, name) }));
  const linked = changes.find(({ widget }) => !widget);
  if (linked) return { label: `${nameOf(patch)} gets its ${linked.name} from another node` };
  const isSet = patch.node.mode === LiteGraph.ALWAYS && changes.every(({ widget, value }) => widget.value === value);
  if (isSet) return { label: `${nameOf(patch)} has these settings` };
  const apply = () => {
    patch.node.mode = LiteGraph.ALWAYS;
    for (const { widget, value } of changes) set(widget, value);
  };
  return { label: `Apply to ${nameOf(patch)}`, apply: undoable(apply) };
}

function offerToBypass(patch) {
  if (patch.node.mode === BYPASS) return { label: `${nameOf(patch)} is bypassed` };
  return { label: `Bypass ${nameOf(patch)}`, apply: undoable(() => (patch.node.mode = BYPASS)) };
}

// The widget that holds an input's value, which may be on a subgraph's node. None if a node computes it.
export function widgetOf(place, name) {
  const holder = ({ node, parent }, input) => {
    const link = linkTo(node, input);
    if (!link) return node.getWidgetFromSlot(input);
    return node.graph.getNodeById(link.origin_id) ? undefined : holder(parent, parent.node.inputs[link.origin_slot]);
  };
  return holder(place, inputOf(place.node, { name }));
}

export function set(widget, value) {
  widget.value = value;
  widget.callback?.(value);
}

// Between Compare's model and the other nodes that take it.
function addPatch(compare, settings) {
  const { graph } = compare;
  const feed = linkTo(compare, compare.inputs[0]);
  const source = graph.getNodeById(feed.origin_id);
  const siblings = [...graph.links.values()].filter(
    (link) => link.origin_id === feed.origin_id && link.origin_slot === feed.origin_slot,
  );
  const patch = LiteGraph.createNode(PATCH);
  patch.pos = [compare.pos[0] + compare.size[0] + GAP, compare.pos[1]];
  graph.add(patch);
  for (const [name, value] of Object.entries(settings)) set(patch.widgets.find((widget) => widget.name === name), value);
  if (source) source.connect(feed.origin_slot, patch, 0);
  else graph.inputs[feed.origin_slot].connect(patch.inputs[0], patch);
  for (const { target_id: id, target_slot: slot } of siblings) {
    const target = graph.getNodeById(id);
    if (!target) graph.outputs[slot].connect(patch.outputs[0], patch);
    else if (target.comfyClass !== COMPARE) patch.connect(0, target, slot);
  }
}

export function undoable(change) {
  return () => {
    app.canvas.emitBeforeChange();
    try {
      change();
    } finally {
      app.canvas.emitAfterChange();
      app.canvas.setDirty(true, true);
    }
  };
}
