// Gives the pack's nodes their panels, and keeps those in step with the workflow and the server.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { currentHistory, keepAcrossReloads } from "./histories.js";
import { drawNotices } from "./notices.js";
import { drawPanel } from "./panels.js";
import { COMPARE, LOADER, PATCH, RAYLIGHT, REPORT, SWEEP, allPlaces } from "./places.js";
import { follow, isFollowed, refreshResults, watchQueue } from "./prompts.js";
import { refreshMachine } from "./server.js";
import { showDefaultMode } from "./settings.js";
import { showSparseWidgets } from "./sparse_widgets.js";
import { drawSweep } from "./sweep.js";
import { viewer } from "./views.js";

const WIDGET_TYPE = "attention_patch_status";
const PANEL_CLASS = "attention-patch-status";
// The width of a new node, and the least height of its panel.
const SIZES = { [PATCH]: [400, 230], [LOADER]: [400, 60], [RAYLIGHT]: [400, 60], [REPORT]: [400, 180], [COMPARE]: [620, 580], [SWEEP]: [640, 760] };
// No event tells of every change to a workflow, because other packs make some of them.
const REDRAW_MS = 400;
const NEWS = ["status", "executed", "execution_start", "attention_patch.ran", "attention_patch.warnings", "attention_patch.sweep"];
const panels = new WeakMap();

function addPanel(node) {
  const [width, height] = SIZES[node.comfyClass];
  const panel = Object.assign(element("div"), { className: PANEL_CLASS });
  const widget = node.addDOMWidget("status", WIDGET_TYPE, panel, { serialize: false, getMinHeight: () => height });
  // The option keeps it out of prompts, and the property out of saved workflows.
  widget.serialize = false;
  panels.set(node, panel);
  node.setSize([width, node.size[1]]);
}

function after(owner, name, action) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args);
    action();
    return result;
  };
}

function setUpPatch(node) {
  const update = () => showSparseWidgets(node);
  after(node.widgets.find((widget) => widget.name === "mode"), "callback", update);
  after(node, "onConfigure", update);
  update();
}

function setUpCompare(node) {
  // The panel shows the chart, so ComfyUI's own preview must not, in either way of drawing nodes.
  node.hideOutputImages = true;
  node.onDrawBackground = undefined;
}

// After an undo or a change of tab, Nodes 2.0 in front end 1.47 goes on showing the panel of the id's earlier node.
function mount(node) {
  if (panels.get(node).isConnected || node.graph !== app.canvas.graph) return;
  document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] .${PANEL_CLASS}`)?.replaceWith(panels.get(node));
}

function drawAll() {
  const places = allPlaces();
  const history = currentHistory();
  if (history?.pending.length && !isFollowed(history)) follow(history);
  const viewOf = viewer(history, places);
  for (const node of new Set(places.map((place) => place.node).filter((node) => panels.has(node)))) {
    if (node.comfyClass === PATCH) showSparseWidgets(node);
    const uses = places.filter((place) => place.node === node).map((place) => ({ place, view: viewOf(place) }));
    (node.comfyClass === SWEEP ? drawSweep : drawPanel)(panels.get(node), node, uses, places);
    mount(node);
  }
  drawNotices(places, viewOf, Boolean(history));
}

const refreshServer = () => refreshMachine().then(showDefaultMode);

app.registerExtension({
  name: "AttentionPatch.status",
  setup() {
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    keepAcrossReloads();
    for (const event of NEWS) api.addEventListener(event, refreshResults);
    // A new server may have another card, a run may have timed the kernels, and another window may have set a default mode.
    for (const event of ["reconnected", "attention_patch.ran"]) api.addEventListener(event, refreshServer);
    addEventListener("focus", refreshServer);
    refreshServer();
    setInterval(drawAll, REDRAW_MS);
  },
  nodeCreated(node) {
    if (!(node.comfyClass in SIZES)) return;
    watchQueue();
    addPanel(node);
    if (node.comfyClass === PATCH) setUpPatch(node);
    if (node.comfyClass === COMPARE) setUpCompare(node);
  },
});
