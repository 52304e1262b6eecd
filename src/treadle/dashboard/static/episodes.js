// The list of episodes, with its filters.

import { ask, isReport, link } from "api";
import { fill, h, notice, region } from "dom";
import { count, figure, signed } from "format";
import { address, changed, choice, input, stepRange } from "route";

const FILTERS = ["first", "last", "least", "most", "split", "row", "end", "task", "role", "text", "order"];
const ORDERS = [["", "Newest"], ["oldest", "Oldest"], ["best", "Highest reward"], ["worst", "Lowest reward"]];
const PAGE = 40;
const PROMPT_SHOWN = 90; // characters, of its end, where the question is

let left = null; // the list as it was when an episode was opened from it

export const rowName = ({ split, row }) => `${split} ${figure(row + 1)}`;
export const advantage = (value) => h(`span.${value > 0 ? "good" : value < 0 ? "bad" : "hint"}`, signed(value));
export const ending = (reason) => h(`span.chip${["finished", "terminated"].includes(reason) ? "" : ".odd"}`, reason);

export function episodes(route, run) {
  const selection = { run: run.name, ...Object.fromEntries(FILTERS.map((name) => [name, route[name]])) };
  const [rows, foot, isLanguage] = [h("tbody"), h("div.foot", { role: "status" }), run.kind === "language"];
  const toolbar = region("div.toolbar", (labels) => !isReport && filters(labels, selection, isLanguage));
  const [held, news] = [h("span"), h("button.inline", { id: "news", hidden: true }, "Show the new ones")];
  const texts = isLanguage ? ["Prompt", "Last reply"] : [];
  const headings = ["Step", isLanguage ? "Row" : "Set", isLanguage ? "Reward" : "Return"];
  headings.push(...(isLanguage ? ["Advantage", "Tokens"] : ["Length"]), "End", ...texts);
  const list = h("table.episodes", h("thead", h("tr", headings.map((own) => h("th", { scope: "col" }, own)))), rows);
  let [newest, listed, loads] = [null, undefined, 0]; // the last episode's id now, and when the list was loaded
  let following = null;
  const key = JSON.stringify(selection);
  rows.onclick = ({ target }) => {
    left = { key, listed, following, shown: [...rows.children], opened: target.closest("tr"), scroll: scrollY };
  };

  function restore({ shown, opened, scroll, ...rest }) {
    listed = rest.listed;
    fill(rows, shown);
    finish(rest.following);
    opened.querySelector("a").focus({ preventScroll: true });
    scrollTo(0, scroll);
  }

  /** A search that finds little takes several answers to fill a page. */
  async function load(next) {
    const [own, before] = [++loads, next ? rows.children.length : 0];
    do {
      const answer = await ask("episodes", { ...selection, ...next });
      if (own !== loads || !list.isConnected) return;
      if (!next) fill(rows);
      rows.append(...answer.episodes.map((episode) => row(episode, isLanguage)));
      next = answer.next;
      if (next) fill(foot, `Searching, now at ${/best|worst/.test(route.order) ? "reward" : "step"} ${figure(next.after_key)}`);
    } while (next && rows.children.length < before + PAGE);
    finish(next);
  }

  function finish(next) {
    following = next;
    const onclick = () => retrying(load(next).then(() => rows.children[total]?.querySelector("a").focus()));
    const total = rows.children.length;
    const end = total ? `${count(total, "episode")} in all.` : "No episode matches.";
    fill(foot, next ? h("button", { onclick }, "Show more") : end);
  }
  const retrying = (loading) => loading.catch((error) => fill(foot, notice("error", error.message)));
  function reload() {
    [listed, news.hidden] = [newest, true];
    return load();
  }
  news.onclick = () => retrying(reload());

  const exporting = !isReport && h("a.button", { href: link("export", selection), download: true }, "Export JSONL");
  return {
    element: [toolbar, h("div.toolbar", h("p.hint.grow", held, news), exporting), h("div.card.flush", h("div.scrolling", list), foot)],
    async update() {
      const facets = await ask("facets", { run: run.name });
      toolbar.show(facets.labels);
      fill(held, keptText(facets));
      newest = facets.newest;
      if (left?.key === key && listed === undefined) restore(left);
      left = null;
      // Rows do not move under a reader, and a search does not start over by itself.
      if (listed === undefined || (!rows.children.length && !selection.text)) await reload();
      else news.hidden = newest === listed;
    },
  };
}

function keptText({ kept, removed, first, last }) {
  if (isReport) return "A sample of groups: from all over the run, and held-out rows before and after.";
  if (!kept) return "The run holds no episodes.";
  const older = removed ? ` The ${figure(removed)} before them were removed, as keep_episodes says.` : "";
  return `The run holds ${count(kept, "episode")}, of steps ${figure(first)} to ${figure(last)}.${older} `;
}

function filters(labels, selection, isLanguage) {
  const oneOf = (label, name, kind) => labels[kind]?.length > 0 && choice(label, name, [["", "All"], ...labels[kind]]);
  const isFiltered = FILTERS.some((name) => selection[name]);
  return [
    isLanguage && input("Search", "text", { type: "search", placeholder: "Messages, tool calls, errors" }),
    stepRange(),
    input("Reward from", "least", { step: "any" }),
    input("Reward to", "most", { step: "any" }),
    oneOf("Set", "split", "split"),
    oneOf("Task", "task", "task"),
    oneOf("Role", "role", "role"),
    oneOf("End", "end", "end_reason"),
    choice("Order", "order", ORDERS),
    selection.row && h("a.button", { href: changed({ row: null }) }, `Row ${Number(selection.row) + 1} ✕`),
    isFiltered && h("a.button", { href: address({ view: "episodes", run: selection.run }) }, "Clear"),
  ];
}

const tail = (text) => (text.length > PROMPT_SHOWN ? `…${text.slice(-PROMPT_SHOWN).replace(/^\S* /, " ")}` : text);

function row(episode, isLanguage) {
  const label = `Step ${episode.step}, ${rowName(episode)}, episode ${episode.member + 1}`;
  const opener = h("a", { href: changed({ view: "group", id: episode.id }), "aria-label": label }, figure(episode.step));
  const cells = [opener, isLanguage ? rowName(episode) : episode.split, h("b", figure(episode.reward))];
  if (isLanguage) cells.push(advantage(episode.advantage));
  cells.push(figure(episode.length), ending(episode.end_reason));
  const onclick = ({ target }) => target !== opener && !String(getSelection()) && opener.click();
  const texts = isLanguage ? [tail(episode.prompt ?? ""), episode.completion] : [];
  return h("tr", { onclick }, cells.map((cell) => h("td", cell)), texts.map((text) => h("td.text", h("div", text))));
}
