// Hides the inputs of an Attention Patch that only sla reads, while another mode is chosen.
import { defaultBound, inputOf, linkTo } from "./places.js";

const NAMES = ["sparsity", "sparse_start", "sparse_end", "dense_blocks", "skipped", "regroup", "max_error", "references"];

export function showSparseWidgets(patch) {
  const isLinked = (widget) => Boolean(linkTo(patch, inputOf(patch, widget)));
  const mode = patch.widgets.find((widget) => widget.name === "mode");
  const mayBeSparse = mode.value === "sla" || isLinked(mode);
  for (const widget of patch.widgets.filter(({ name }) => NAMES.includes(name))) {
    // The other modes warn of a max_error that the user chose, so it must be within reach.
    const isWarnedOf = widget.name === "max_error" && ![0, defaultBound()].includes(widget.value);
    const isHidden = !mayBeSparse && !isLinked(widget) && !isWarnedOf;
    if (Boolean(widget.hidden) === isHidden) continue;
    widget.hidden = widget.options.hidden = isHidden;
    patch.expandToFitContent();
    patch.setDirtyCanvas(true, true);
  }
}
