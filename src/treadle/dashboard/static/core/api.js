// Requests the page's data: from the server, or in a report from the page itself.

import { queryString } from "route";

const snapshot = JSON.parse(document.getElementById("snapshot").textContent);
export const isReport = snapshot !== null;
export const savedAt = snapshot?.saved_at;

/** Says whether a route can be asked for. A report has the answers of only some. */
export function hasAnswer(route) {
  return !isReport || route in snapshot;
}

/** Says whether an episode can be opened. A report holds only a sample of them. */
export function hasEpisode(id) {
  return !isReport || !groupFromSnapshot(id).error;
}

export function apiUrl(route, parameters) {
  return `api/${route}?${queryString(parameters)}`;
}

/** Returns the address of a clip or an image. */
export function fileUrl(run, name) {
  if (isReport) return snapshot.files[name];
  return apiUrl("file", { run, name });
}

/** Returns the answer of one of the server's routes, or throws its message. */
export async function request(route, parameters = {}) {
  let answer;
  if (isReport) answer = answerFromSnapshot(route, parameters);
  else answer = await answerFromServer(route, parameters);
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function answerFromServer(route, parameters) {
  // The page's own address may hold a password, and `fetch` refuses such an address.
  const url = new URL(apiUrl(route, parameters), location.origin + location.pathname);
  try {
    const response = await fetch(url);
    return await response.json();
  } catch {
    return { error: "The dashboard's server does not answer. Is treadle ui still running?" };
  }
}

function answerFromSnapshot(route, parameters) {
  if (route === "episodes") {
    return { episodes: snapshot.groups.flatMap((group) => group.episodes), next: null };
  }
  if (route === "group") return groupFromSnapshot(Number(parameters.id));
  return snapshot[route];
}

function groupFromSnapshot(episodeId) {
  for (const group of snapshot.groups) {
    if (group.episodes.some((episode) => episode.id === episodeId)) return group;
  }
  return { error: "That episode is not part of this report." };
}
