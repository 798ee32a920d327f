// A workflow that was saved before an input existed must keep its meaning.
// Left alone, the front end would give that input the default of a newly added node.
import { app } from "../../scripts/app.js";

// What a patch of format 1 means by lacking these inputs.
const FORMAT_1 = { max_error: 0, references: "exact" };

function migrateWidgets(node, values) {
  for (const [name, value] of Object.entries({ ...FORMAT_1, forecast: 0 })) {
    const index = node.widgets.findIndex((widget) => widget.name === name);
    // By type, because some front ends saved the status panel's empty text after the last input.
    if (index >= 0 && typeof values[index] !== typeof value) node.widgets[index].value = value;
  }
}

// The server's rule: only an export of format 1 has sparse_start and no references.
function migrateApiNode(node) {
  const inputs = node?.inputs ?? {};
  const isFormat1 = node?.class_type === "AttentionPatch" && "sparse_start" in inputs && !("references" in inputs);
  return isFormat1 ? { ...node, inputs: { ...FORMAT_1, ...inputs } } : node;
}

app.registerExtension({
  name: "AttentionPatch.migration",
  init() {
    // A workflow in API form has no hook of its own, and its nodes are never configured.
    const loadApiJson = app.loadApiJson;
    app.loadApiJson = function (prompt, ...others) {
      const nodes = Object.entries(prompt).map(([id, node]) => [id, migrateApiNode(node)]);
      return loadApiJson.call(this, Object.fromEntries(nodes), ...others);
    };
  },
  nodeCreated(node) {
    if (node.comfyClass !== "AttentionPatch") return;
    const onConfigure = node.onConfigure;
    node.onConfigure = function (saved, ...others) {
      if (Array.isArray(saved?.widgets_values)) migrateWidgets(this, saved.widgets_values);
      return onConfigure?.call(this, saved, ...others);
    };
  },
});
