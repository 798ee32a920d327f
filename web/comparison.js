// Attention Compare's result: the advice and the buttons that apply it, the table and the chart.
import { api } from "../../scripts/api.js";
import { button, element, part } from "./elements.js";

const COLUMNS = ["setting", "ms", "speed-up", "error", "worst", "ran as"];
const ON_APPLY = "Applying mutes this node, so that the next run is the fast one. A patch keeps its forecast, which only Attention Sweep measures.";

export function comparisonParts({ comparison, chart }, offers) {
  const buttons = offers.map(({ label, apply }) => Object.assign(button(label, apply), { disabled: !apply }));
  const { summary = "", text } = comparison.recommended;
  return [
    part("recommendation", part("summary", summary), text.slice(summary.length)),
    part("offers", ...buttons),
    part("note", ON_APPLY),
    part("table", table(comparison)),
    part("chart", image(chart)),
  ];
}

function table({ rows, recommended }) {
  const fraction = (error) => error?.toFixed(4) ?? "broken";
  const lines = rows.map((row) => {
    const ranAs = [row.kernels.join(", "), ...row.reasons.map((reason) => `(${reason})`)].join(" ");
    const figures = [row.milliseconds.toFixed(2), `${row.speed_up.toFixed(2)}x`, fraction(row.error), fraction(row.worst_error)];
    const line = element("tr", ...[row.setting, ...figures, ranAs].map((text) => element("td", text)));
    line.classList.toggle("recommended", row.setting === recommended.setting);
    return line;
  });
  return element("table", element("tr", ...COLUMNS.map((name) => element("th", name))), ...lines);
}

function image(file) {
  const made = element("img");
  made.alt = "Speed against error, as in the table";
  made.src = api.apiURL(`/view?${new URLSearchParams(file)}`);
  // ComfyUI deletes its previews when it starts.
  made.onerror = () => made.remove();
  return made;
}
