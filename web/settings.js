// The switch for every workflow. ComfyUI stores the value on the server, where nodes/default_mode.py reads it.
import { app } from "../../scripts/app.js";
import { watchQueue } from "./prompts.js";
import { machine } from "./server.js";

const ID = "AttentionPatch.DefaultMode";
const NAME = "Mode for models that have no Attention Patch";
const VARIABLE = "ATTENTION_PATCH_DEFAULT";
const OPTIONS = ["off", "auto", "dense", "sage2", "sage2++", "int8", "sla"];

export function showDefaultMode() {
  const { mode, source } = machine.default ?? {};
  if (mode) watchQueue();
  // The variable wins, so the setting then shows its mode and offers no other.
  const isFixed = source === VARIABLE;
  Object.assign(app.ui.settings.settingsLookup[ID], {
    name: isFixed ? `${NAME} (set by ${VARIABLE})` : NAME,
    options: isFixed ? [{ text: mode ?? "off", value: app.extensionManager.setting.get(ID) }] : OPTIONS,
    attrs: { disabled: isFixed },
  });
}

function onChange(value, earlier) {
  if (value !== "off") watchQueue();
  // The front end also calls this as the page loads, with no earlier value.
  if (earlier === undefined || machine.default?.source === VARIABLE) return;
  // The server is told only afterwards, so it cannot be asked yet.
  machine.default = { mode: value === "off" ? null : value, source: `the setting ${ID}` };
}

app.registerExtension({
  name: "AttentionPatch.settings",
  settings: [
    {
      id: ID,
      category: ["Attention Patch", "Every workflow", "Default mode"],
      name: NAME,
      tooltip:
        "auto: the fastest mode that skips nothing. sla: sparse, the fastest and the least exact. " +
        "It applies from the next run on, to API prompts too. A box over the canvas says what it saved.",
      type: "combo",
      options: OPTIONS,
      defaultValue: "off",
      onChange,
    },
  ],
});
