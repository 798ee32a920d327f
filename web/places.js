// Where nodes are. A node in a subgraph has one place for each use of that subgraph, with an id such as "5:3".
import { app } from "../../scripts/app.js";

export const PATCH = "AttentionPatch";
export const LOADER = "AttentionPatchLoader";
export const REPORT = "AttentionPatchReport";
export const COMPARE = "AttentionPatchCompare";
export const RAYLIGHT = "AttentionPatchRaylight";
export const SWEEP = "AttentionPatchSweep";

// `parent` is the place of the subgraph's node, and null in the workflow itself.
export function placeOf(node, parent) {
  return { id: parent ? `${parent.id}:${node.id}` : String(node.id), node, parent };
}

export function allPlaces(parent = null) {
  const graph = parent ? parent.node.subgraph : app.graph;
  return graph.nodes.flatMap((node) => {
    const place = placeOf(node, parent);
    return node.subgraph ? [place, ...allPlaces(place)] : [place];
  });
}

// Neither bypassed nor muted.
export function isEnabled({ node, parent }) {
  return node.mode === LiteGraph.ALWAYS && (!parent || isEnabled(parent));
}

export function isSampler(place) {
  const { node } = place;
  const has = (slots, ...types) => slots.some(({ type }) => types.includes(type));
  const isOther = !node.subgraph && ![REPORT, COMPARE].includes(node.comfyClass);
  return isOther && isEnabled(place) && has(node.inputs, "MODEL", "GUIDER") && has(node.outputs, "LATENT");
}

export function nameOf({ node, parent }) {
  const name = `${node.title} #${node.id}`;
  return parent ? `${name} in ${nameOf(parent)}` : name;
}

export function linkTo(node, input) {
  return input?.link == null ? undefined : node.graph.links.get(input.link);
}

export function inputOf(node, widget) {
  return node.inputs.find((input) => input.widget?.name === widget.name);
}

// The max_error of a newly added patch.
export function defaultBound() {
  return LiteGraph.registered_node_types[PATCH].nodeData.input.optional.max_error[1].default;
}
