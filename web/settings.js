// The switch for every workflow. ComfyUI stores the value on the server, where nodes/default_mode.py reads it.
import { app } from "../../scripts/app.js";
import { watchQueue } from "./prompts.js";
import { fetchStatus } from "./server.js";

const VARIABLE = "ATTENTION_PATCH_DEFAULT";

async function onChange(value, earlier) {
  if (value !== "off") watchQueue();
  // The front end also calls this as the page loads, with no earlier value.
  if (earlier === undefined) return;
  const status = await fetchStatus();
  if (status.default.source !== VARIABLE) return;
  app.extensionManager.toast.add({
    severity: "warn",
    summary: "Attention Patch",
    detail: `This setting has no effect, because the server was started with ${VARIABLE}.`,
  });
}

app.registerExtension({
  name: "AttentionPatch.settings",
  settings: [
    {
      id: "AttentionPatch.DefaultMode",
      category: ["Attention Patch", "Every workflow", "Default mode"],
      name: "Mode for models that have no Attention Patch",
      tooltip:
        "auto: the fastest mode that skips nothing. sla: sparse, the fastest and the least exact. " +
        "It applies from the next run on, to API prompts too. The log says what ran.",
      type: "combo",
      options: ["off", "auto", "dense", "sage2", "sage2++", "int8", "sla"],
      defaultValue: "off",
      onChange,
    },
  ],
});
