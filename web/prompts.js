// Follows each prompt from the workflow that queued it to its end, and puts its results into that workflow's history.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fingerprinter } from "./fingerprints.js";
import { currentHistory, startHistory } from "./histories.js";
import { allPlaces } from "./places.js";
import { fetchResults, machine } from "./server.js";

// Enough to go back a few settings, by hand or by undo, and find their results.
const RESULTS_KEPT = 5;
const followed = new Set();
let refreshing = Promise.resolve();
let isRefreshWaiting = false;
let isWatching = false;

// Called once a node or the default mode may have results, so that other users' queue stays as it is.
export function watchQueue() {
  if (isWatching) return;
  isWatching = true;
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, data, ...others) {
    // Another pack may queue a prompt of its own.
    if (data.workflow?.id !== app.graph.id) return queuePrompt.call(this, number, data, ...others);
    const history = currentHistory() ?? startHistory();
    const fingerprint = fingerprinter();
    const fingerprints = Object.fromEntries(allPlaces().map((place) => [place.id, fingerprint(place)]));
    const defaultMode = machine.default?.mode;
    let answer;
    try {
      answer = await queuePrompt.call(this, number, data, ...others);
    } catch (error) {
      history.ended = { state: "failed", fingerprints };
      throw error;
    }
    history.pending.push({ id: answer.prompt_id, number: answer.number, state: "waiting", fingerprints, defaultMode });
    history.pending.sort((first, second) => first.number - second.number);
    follow(history);
    return answer;
  };
}

export function follow(history) {
  followed.add(history);
  refreshResults();
}

export const isFollowed = (history) => followed.has(history);

// One at a time, so that an older answer cannot replace a newer one.
export function refreshResults() {
  if (isRefreshWaiting) return;
  isRefreshWaiting = true;
  refreshing = refreshing.then(async () => {
    isRefreshWaiting = false;
    for (const history of followed) {
      // The next event, or the next connection, asks again.
      await refresh(history).catch((error) => console.warn("Attention Patch could not fetch its results:", error));
    }
  });
}

async function refresh(history) {
  let isQueueBlocked = false;
  for (const prompt of [...history.pending]) {
    // In a long batch, the prompts behind one that waits are waiting too.
    if (isQueueBlocked && prompt.state === "waiting") continue;
    const { state, nodes } = await fetchResults(prompt.id);
    for (const [id, result] of Object.entries(nodes)) store(history, prompt, id, result);
    isQueueBlocked ||= state === "waiting";
    if (state === "waiting" || state === "running") prompt.state = state;
    else end(history, prompt, state);
  }
  if (!history.pending.length) followed.delete(history);
}

function store(history, prompt, id, { depends_on: dependsOn, ...facts }) {
  const fingerprints = Object.fromEntries(dependsOn.map((other) => [other, prompt.fingerprints[other] ?? null]));
  const others = (history.results[id] ?? []).filter(
    (result) => result.promptId !== prompt.id && JSON.stringify(result.fingerprints) !== JSON.stringify(fingerprints),
  );
  history.results[id] = [{ ...facts, promptId: prompt.id, fingerprints, defaultMode: prompt.defaultMode }, ...others].slice(0, RESULTS_KEPT);
}

function end(history, prompt, state) {
  history.pending = history.pending.filter((other) => other !== prompt);
  // A prompt that the server no longer knows was taken out of the queue, or was running when the server stopped.
  if (state === "unknown" && prompt.state === "waiting") return;
  history.ended = { ...prompt, state: state === "finished" ? state : "failed" };
}
