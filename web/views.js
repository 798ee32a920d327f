// Decides which result a node shows, and whether it still applies to the workflow as it is now.
import { fingerprinter, isOfType } from "./fingerprints.js";
import { SWEEP, isEnabled } from "./places.js";
import { machine } from "./server.js";

// The id under which the server reports the default mode, which has no node.
export const DEFAULT_MODE = { id: "default" };

// Returns a function from a place to {result, whyEarlier, isRunning, wasPassedOver, wasSwept}, all of which may be absent.
export function viewer(history, places) {
  const fingerprint = fingerprinter();
  const byId = new Map(places.map((place) => [place.id, place]));
  const isUnchanged = (id, then) => (byId.has(id) ? fingerprint(byId.get(id)) : null) === then;
  const ended = history?.ended;
  const hasJustRun = ({ id }) => history?.results[id]?.some((result) => result.promptId === ended?.id);
  const wasSwept = places.some((place) => place.node.comfyClass === SWEEP && hasJustRun(place));

  function whyOutdated(result) {
    const card = (result.report ?? result.comparison)?.card.name;
    if (card && machine.card.name && card !== machine.card.name) return `it ran on ${card}`;
    if (hasOtherDefaultMode(result)) return "the default mode has changed since";
    const applies = Object.entries(result.fingerprints).every(([id, then]) => isUnchanged(id, then));
    return applies ? undefined : "the workflow has changed since";
  }

  return (place) => {
    // Once a workflow has been cleared, its ids are given out again.
    const isOwn = (result) => place === DEFAULT_MODE || isOfType(result.fingerprints[place.id], place.node);
    // A node that works may leave no result to replace its error.
    const holds = (result) => !result.error || result.promptId === ended?.id;
    const results = history?.results[place.id]?.filter((result) => isOwn(result) && holds(result)) ?? [];
    const result = results.find((each) => !whyOutdated(each)) ?? results[0];
    if (!result) {
      return { wasPassedOver: ended?.state === "finished" && isUnchanged(place.id, ended.fingerprints[place.id]), wasSwept };
    }
    if (place !== DEFAULT_MODE && !result.comparison && !isEnabled(place)) return { result, whyEarlier: "this node is bypassed or muted" };
    const isRunning = history.pending.some((prompt) => prompt.id === result.promptId);
    const hasFailedSince = ended?.state === "failed" && ended.id !== result.promptId && !isRunning;
    const whyEarlier = whyOutdated(result) ?? (hasFailedSince ? "the latest run did not finish" : undefined);
    return { result, whyEarlier, isRunning };
  };
}

// It matters only to a model that has no patch of its own.
function hasOtherDefaultMode({ report, defaultMode }) {
  if (!report || !machine.default || (report.settings && !report.default_mode)) return false;
  return (report.settings?.mode ?? defaultMode) !== machine.default.mode;
}

// The first line: what went wrong, or else what was saved.
export function headlineOf({ result, isRunning }) {
  const summary = (result.report ?? result.comparison?.recommended)?.summary;
  return result.error ?? summary ?? result.warnings?.[0] ?? (isRunning ? "Running…" : "");
}

// Those that the first line does not hold.
export function warningsOf(result) {
  const { warnings, report } = result;
  const broken = report?.not_finite ? [`The result is not finite. ${report.not_finite.advice}`] : [];
  return (warnings ?? [...broken, ...(report?.warnings ?? [])]).filter((text) => !headlineOf({ result }).includes(text));
}
