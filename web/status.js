// Shows the server's card on every Attention Patch node and, after a run, the kernels that ran.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const panels = new WeakMap();
let label;

function cardLabel() {
  label ??= api
    .fetchApi("/attention_patch/status")
    .then((response) => response.json())
    .then((status) => status.card.label)
    .catch(() => {
      label = undefined;
      return "Card unknown: the server did not answer";
    });
  return label;
}

// A node inside subgraphs has an id such as "5:3".
function findNode(id) {
  let node;
  for (const part of String(id).split(":")) {
    node = (node ? node.subgraph : app.graph)?.getNodeById(part);
    if (!node) break;
  }
  return node;
}

function addPanel(node, isPatch) {
  const [panel, card, warnings, ran] = ["div", "strong", "div", "div"].map((tag) => document.createElement(tag));
  panel.className = "attention-patch-status";
  panel.style.cssText = "font: 11px/1.4 sans-serif; color: var(--input-text); overflow-y: auto; white-space: pre-line";
  warnings.style.color = "#e8a33d";
  panel.append(card, warnings, ran);
  if (isPatch) {
    ran.textContent = "Not run yet.";
    cardLabel().then((text) => (card.textContent = text));
  }
  const widget = node.addDOMWidget("status", "attention_patch_status", panel, {
    serialize: false,
    getMinHeight: () => (isPatch ? 130 : 50),
  });
  // The option keeps it out of prompts, and the property out of saved workflows.
  widget.serialize = false;
  panels.set(node, { warnings, ran });
}

app.registerExtension({
  name: "AttentionPatch.status",
  setup() {
    api.addEventListener("attention_patch.ran", ({ detail }) => {
      const ran = panels.get(findNode(detail.node))?.ran;
      if (ran) ran.textContent = detail.lines.join("\n");
    });
    api.addEventListener("attention_patch.warnings", ({ detail }) => {
      const warnings = panels.get(findNode(detail.node))?.warnings;
      if (warnings) warnings.textContent = detail.warnings.join("\n");
    });
  },
  nodeCreated(node) {
    if (node.comfyClass === "AttentionPatch") addPanel(node, true);
    if (node.comfyClass === "AttentionPatchLoader") addPanel(node, false);
  },
});
