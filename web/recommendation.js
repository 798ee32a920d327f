// Applies Attention Compare's recommendation and leaves a workflow that runs with it, as one step that undo takes back.
import { app } from "../../scripts/app.js";
import { PATCH, allPlaces, defaultBound, inputOf, isEnabled, isSampler, linkTo, nameOf } from "./places.js";
import { addPatch, addSampler, modelLinks, mute } from "./rewiring.js";
import { machine } from "./server.js";

const BYPASS = 4;

// Returns the buttons, as {label, apply}. `settings` is null where no patch is best.
export function offersFor(settings, compare, places) {
  return changesFor(settings, compare, places).map(({ label, change }) => {
    const apply = () => {
      // A double click's second half finds the work done.
      const now = changesFor(settings, compare, allPlaces()).find((each) => each.label === label);
      if (now?.change) undoable(now.change)();
    };
    return { label, apply: change && apply };
  });
}

function changesFor(settings, compare, places) {
  const sources = modelLinks(compare.node).map((link) => compare.node.graph.getNodeById(link.origin_id));
  if (!sources.length) return [];
  const isOn = isEnabled(compare);
  const standsForSampler = isOn && (compare.node.outputs.at(-1).links?.length > 0 || !places.some(isSampler));
  // Through a subgraph, any patch may lie on the model's way.
  const mayFeed = (patch) => sources.some((source) => source === patch || !source || source.subgraph);
  const isUsed = ({ node }) => node.comfyClass === PATCH && (standsForSampler ? mayFeed(node) : node.outputs[0].links?.length);
  const patches = places.filter(isUsed);
  const offers = patches.length ? patches.map((patch) => offerToSet(patch, settings)) : [offerToAdd(compare, settings)];
  return offers.map(({ label, done, change }) => {
    if (!change || (done && !isOn)) return { label: done ?? label };
    const whole = () => {
      if (standsForSampler) addSampler(compare.node);
      change();
      mute(compare.node);
    };
    return { label, change: whole };
  });
}

// A bypassed patch would lose its forecast, and get the default mode.
function orExact(settings, patch) {
  const exact = { mode: "dense", max_error: defaultBound() };
  return settings ?? (machine.default?.mode || (patch && widgetOf(patch, "forecast")?.value !== 0) ? exact : null);
}

function offerToAdd(compare, recommended) {
  const settings = orExact(recommended);
  if (!settings) return { label: "Go on without a patch", done: "There is no patch", change: () => {} };
  return { label: "Add an Attention Patch with these settings", change: () => addPatch(compare.node, settings) };
}

function offerToSet(patch, recommended) {
  const settings = orExact(recommended, patch);
  const name = nameOf(patch);
  const changes = Object.entries(settings ?? {}).map(([input, value]) => ({ input, value, widget: widgetOf(patch, input) }));
  const linked = changes.find(({ widget }) => !widget);
  if (linked) return { label: `${name} gets its ${linked.input} from another node` };
  const mode = settings ? LiteGraph.ALWAYS : BYPASS;
  const isSet = patch.node.mode === mode && changes.every(({ widget, value }) => widget.value === value);
  const change = () => {
    patch.node.mode = mode;
    for (const { widget, value } of changes) set(widget, value);
  };
  const [label, done] = settings ? [`Apply to ${name}`, `${name} has these settings`] : [`Bypass ${name}`, `${name} is bypassed`];
  return { label, done: isSet ? done : undefined, change };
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
