// A node's fingerprint changes when its inputs do, or those of any node that leads to it.
// It is read from the graph, because making a prompt runs other packs' code, which may upload files or roll dice.
import { COMPARE, PATCH, inputOf, linkTo, placeOf } from "./places.js";

// Returns a function from a place to its fingerprint, which holds until the graph changes.
export function fingerprinter() {
  const plain = reader(false);
  // Attention Compare leaves patches out, so its result still holds once its advice has been applied.
  const withoutPatches = reader(true);
  return (place) => `${place.node.type} ${(place.node.comfyClass === COMPARE ? withoutPatches : plain)(place)}`;
}

export function isOfType(fingerprint, node) {
  return fingerprint?.startsWith(`${node.type} `);
}

function reader(skipsPatches) {
  const known = new Map();

  function ofNode(place) {
    if (!known.has(place.id)) {
      const { node } = place;
      // The editor allows a cycle.
      known.set(place.id, null);
      const sources = node.inputs.map((input) => [input.name, ofInput(place, input)]);
      const linked = sources.filter(([, source]) => source !== null);
      // Apply mutes Attention Compare, whose result holds all the same.
      const mode = node.comfyClass === COMPARE ? LiteGraph.ALWAYS : node.mode;
      known.set(place.id, hash([node.type, mode, widgetValues(node), linked]));
    }
    return known.get(place.id);
  }

  function ofInput(place, input) {
    const link = linkTo(place.node, input);
    if (link) return ofLink(link, place.node.graph, place.parent);
    const isValue = place.node.subgraph && input?.widget && !isRolled(place.node, input);
    return isValue ? [place.node.getWidgetFromSlot(input)?.value] : null;
  }

  function ofLink({ origin_id: id, origin_slot: slot }, graph, parent) {
    const node = graph.getNodeById(id);
    if (!node) return parent && ofInput(parent, parent.node.inputs[slot]);
    const place = placeOf(setterOf(node) ?? node, parent);
    if (skipsPatches && node.comfyClass === PATCH) return ofInput(place, node.inputs[0]);
    if (!node.subgraph || node.mode !== LiteGraph.ALWAYS) return [ofNode(place), slot];
    const inner = node.subgraph.links.get(node.subgraph.outputs[slot]?.linkIds[0]);
    return inner ? ofLink(inner, node.subgraph, place) : null;
  }

  return ofNode;
}

// KJNodes' Get and Set nodes stand for a link.
function setterOf(node) {
  if (node.type !== "GetNode") return undefined;
  return node.graph.nodes.find((other) => other.type === "SetNode" && other.widgets[0].value === node.widgets[0].value);
}

// A seed that changes by itself would outdate every result as soon as its run was queued.
function changesByItself(widget) {
  return widget?.linkedWidgets?.[0] && widget.linkedWidgets[0].value !== "fixed";
}

// A subgraph's node holds the values of the widgets that it shows, and the nodes inside their control after generate.
function isRolled(node, input) {
  const { subgraph } = node;
  if (!subgraph) return changesByItself(node.getWidgetFromSlot(input));
  return subgraph.inputs[node.inputs.indexOf(input)]?.linkIds.some((id) => {
    const link = subgraph.links.get(id);
    const target = link && subgraph.getNodeById(link.target_id);
    return target && isRolled(target, target.inputs[link.target_slot]);
  });
}

function widgetValues(node) {
  const isInPrompt = (widget) => widget.serialize !== false && widget.options?.serialize !== false;
  return (node.widgets ?? [])
    .filter((widget) => isInPrompt(widget) && !changesByItself(widget) && !linkTo(node, inputOf(node, widget)))
    .map((widget) => widget.value);
}

// FNV-1a. The browser's own digests need a secure page, which a ComfyUI on another machine is not.
function hash(value) {
  let state = 0x811c9dc5;
  for (const character of JSON.stringify(value)) state = Math.imul(state ^ character.codePointAt(0), 0x01000193);
  return state;
}
