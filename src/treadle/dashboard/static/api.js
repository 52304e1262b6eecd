// Answers come from the server, or in a report from the page itself.

import { query } from "route";

const snapshot = JSON.parse(document.getElementById("snapshot").textContent);
export const isReport = snapshot !== null;

export const link = (name, parameters) => `api/${name}?${query(parameters)}`;
export const fileLink = (run, name) => (isReport ? snapshot.files[name] : link("file", { run, name }));

export async function ask(name, parameters = {}) {
  const answer = isReport ? stored(name, parameters) : await fetched(link(name, parameters));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function fetched(path) {
  try {
    return await (await fetch(new URL(path, location.origin + location.pathname))).json();
  } catch {
    return { error: "The dashboard's server does not answer. Is treadle ui still running?" };
  }
}

function stored(name, { id }) {
  if (name === "episodes") return { episodes: snapshot.groups.flatMap((group) => group.episodes), next: null };
  if (name !== "group") return snapshot[name];
  const group = snapshot.groups.find(({ episodes }) => episodes.some((episode) => episode.id === Number(id)));
  return group ?? { error: "That episode is not part of this report." };
}
