// A workflow that was saved before an input existed must keep its meaning.
// Left alone, the front end would give that input the default of a newly added node.
import { app } from "../../scripts/app.js";

// What the server takes each of these to be when a prompt leaves it out.
const WHEN_ABSENT = { sparse_start: 0.2, max_error: 0, references: "exact" };

function migrateWidgets(node, values) {
  for (const [name, value] of Object.entries(WHEN_ABSENT)) {
    const index = node.widgets.findIndex((widget) => widget.name === name);
    // By type, because some front ends saved the status panel's empty text after the last input.
    if (index >= 0 && typeof values[index] !== typeof value) node.widgets[index].value = value;
  }
}

function migratePrompt(prompt) {
  const migrate = (node) =>
    node?.class_type === "AttentionPatch" ? { ...node, inputs: { ...node.inputs, ...absent(node.inputs) } } : node;
  return Object.fromEntries(Object.entries(prompt).map(([id, node]) => [id, migrate(node)]));
}

function absent(inputs) {
  return Object.fromEntries(Object.entries(WHEN_ABSENT).filter(([name]) => inputs?.[name] === undefined));
}

app.registerExtension({
  name: "AttentionPatch.migration",
  init() {
    // A workflow in API form has no hook of its own, and its nodes are never configured.
    const loadApiJson = app.loadApiJson;
    app.loadApiJson = function (prompt, ...others) {
      return loadApiJson.call(this, migratePrompt(prompt), ...others);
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
