// The nodes and links that an Apply button adds to a workflow.
import { COMPARE, PATCH, REPORT, linkTo } from "./places.js";

const GAP = 60;

// The model's way to this node within its graph, nearest first.
export function modelLinks(node) {
  const links = [];
  while (node) {
    const link = linkTo(node, node.inputs.find(({ type }) => type === "MODEL"));
    // The editor allows a cycle.
    if (!link || links.includes(link)) break;
    links.push(link);
    node = node.graph.getNodeById(link.origin_id);
  }
  return links;
}

// Where Compare's model parts from that of the sampler.
export function addPatch(compare, settings) {
  const { graph } = compare;
  const way = modelLinks(compare);
  const feed = way.find((link) => linksFrom(graph, link.origin_id, link.origin_slot).length > 1) ?? way[0];
  const users = linksFrom(graph, feed.origin_id, feed.origin_slot);
  const patch = addBeside(compare, PATCH, Object.entries(settings));
  copyLink(feed, patch, 0);
  for (const link of users) if (graph.getNodeById(link.target_id)?.comfyClass !== COMPARE) takeOver(link, patch);
}

// A KSampler takes Compare's place. Where nothing takes the samples, a report does, or the run would have no output.
export function addSampler(compare) {
  const sampler = addBeside(compare, "KSampler", compare.widgets.map(({ name, value }) => [name, value]));
  for (const input of compare.inputs) {
    const [link, slot] = [linkTo(compare, input), sampler.findInputSlot(input.name)];
    if (link && slot >= 0) copyLink(link, sampler, slot);
  }
  const users = linksFrom(compare.graph, compare.id, compare.outputs.length - 1);
  for (const link of users) takeOver(link, sampler);
  if (users.length) return;
  const report = addBeside(sampler, REPORT, []);
  copyLink(modelLinks(compare)[0], report, 0);
  sampler.connect(0, report, 1);
}

// With the nodes that only show its outputs, which ComfyUI would otherwise refuse for their missing input.
export function mute(node) {
  const { graph } = node;
  node.mode = LiteGraph.NEVER;
  const isStarved = (user) => user.inputs.every((input) => !linkTo(user, input) || isMuted(linkTo(user, input).origin_id));
  const isMuted = (id) => graph.getNodeById(id)?.mode === LiteGraph.NEVER;
  for (const link of node.outputs.flatMap((_, slot) => linksFrom(graph, node.id, slot))) {
    const user = graph.getNodeById(link.target_id);
    if (user && !isMuted(user.id) && isStarved(user)) mute(user);
  }
}

function linksFrom(graph, id, slot) {
  return [...graph.links.values()].filter((link) => link.origin_id === id && link.origin_slot === slot);
}

// A link's end that is no node is an input or an output of the subgraph.
export function copyLink({ origin_id: id, origin_slot: from }, target, slot) {
  const source = target.graph.getNodeById(id);
  if (source) source.connect(from, target, slot);
  else target.graph.inputs[from].connect(target.inputs[slot], target);
}

function takeOver({ target_id: id, target_slot: slot }, source) {
  const target = source.graph.getNodeById(id);
  if (target) source.connect(0, target, slot);
  else source.graph.outputs[slot].connect(source.outputs[0], source);
}

// In the first free place to its right.
export function addBeside(neighbour, type, values) {
  const node = LiteGraph.createNode(type);
  const others = [...neighbour.graph.nodes];
  neighbour.graph.add(node);
  for (const [name, value] of values) {
    const widget = node.widgets.find((each) => each.name === name);
    if (!widget) continue;
    widget.value = value;
    widget.callback?.(value);
  }
  const place = [neighbour.pos[0] + neighbour.size[0] + GAP, neighbour.pos[1]];
  const isInTheWay = ({ pos, size }) =>
    [0, 1].every((axis) => place[axis] < pos[axis] + size[axis] + GAP && pos[axis] < place[axis] + node.size[axis] + GAP);
  while (others.some(isInTheWay)) place[1] += GAP;
  node.pos = place;
  return node;
}
