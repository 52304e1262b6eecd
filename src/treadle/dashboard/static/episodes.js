// The view that lists episodes, with its filters.

import { apiUrl, isReport, request } from "api";
import { choice, input, stepRange } from "controls";
import { fill, h, notice, region, tableHead } from "dom";
import { count, formatNumber, formatSigned } from "format";
import { address, addressWith } from "route";

const FILTERS = [
  "first",
  "last",
  "least",
  "most",
  "split",
  "row",
  "end",
  "task",
  "role",
  "text",
  "order",
];
const ORDERS = [
  ["", "Newest"],
  ["oldest", "Oldest"],
  ["best", "Highest reward"],
  ["worst", "Lowest reward"],
];
const LANGUAGE_HEADINGS = [
  "Step",
  "Row",
  "Reward",
  "Advantage",
  "Tokens",
  "End",
  "Prompt",
  "Last reply",
];
const CONTROL_HEADINGS = ["Step", "Set", "Return", "Length", "End"];
const PAGE_SIZE = 40;
// The list shows this many characters from the end of a prompt, where the question is.
const PROMPT_CHARACTERS = 90;

// This is the list as it was when an episode was opened from it, so that going back restores it.
let savedList = null;

export function rowName({ split, row }) {
  return `${split} ${formatNumber(row + 1)}`;
}

export function advantageLabel(advantage) {
  const text = formatSigned(advantage);
  if (advantage > 0) return h("span.good", text);
  if (advantage < 0) return h("span.bad", text);
  return h("span.hint", text);
}

export function endChip(reason) {
  if (["finished", "terminated"].includes(reason)) return h("span.chip", reason);
  return h("span.chip.odd", reason);
}

/** The table of the selected episodes, which loads them a page at a time. */
class EpisodeList {
  constructor(selection, isLanguage) {
    this.selection = selection;
    this.isLanguage = isLanguage;
    // This is the id of the run's newest episode at the time when the list was loaded.
    this.loadedUpTo = undefined;
    this.nextPage = null;
    // A load gives up when a later one has begun.
    this.loadCount = 0;

    this.body = h("tbody", { onclick: ({ target }) => this.save(target.closest("tr")) });
    this.footer = h("div.foot", { role: "status" });
    const head = tableHead(isLanguage ? LANGUAGE_HEADINGS : CONTROL_HEADINGS);
    const table = h("table.episodes", head, this.body);
    this.element = h("div.card.flush", h("div.scrolling", table), this.footer);
  }

  get length() {
    return this.body.children.length;
  }

  get isLoaded() {
    return this.loadedUpTo !== undefined;
  }

  /** Replaces the rows by the first page. */
  async reload(newestId) {
    this.loadedUpTo = newestId;
    await this.loadPage(null);
  }

  /** Loads the page at `position`. A search that finds little takes several requests for that. */
  async loadPage(position) {
    this.loadCount += 1;
    const thisLoad = this.loadCount;
    const wantedLength = position ? this.length + PAGE_SIZE : PAGE_SIZE;
    do {
      const answer = await request("episodes", { ...this.selection, ...position });
      if (thisLoad !== this.loadCount || !this.element.isConnected) return;
      if (!position) fill(this.body);
      this.body.append(...answer.episodes.map((episode) => episodeRow(episode, this.isLanguage)));
      position = answer.next;
      if (position) this.showSearchProgress(position);
    } while (position && this.length < wantedLength);
    this.showEnd(position);
  }

  async loadMore() {
    const firstNewRow = this.length;
    try {
      await this.loadPage(this.nextPage);
      this.body.children[firstNewRow]?.querySelector("a").focus();
    } catch (error) {
      this.showError(error);
    }
  }

  showSearchProgress(position) {
    const column = ["best", "worst"].includes(this.selection.order) ? "reward" : "step";
    fill(this.footer, `Searching, now at ${column} ${formatNumber(position.after_key)}`);
  }

  showEnd(nextPage) {
    this.nextPage = nextPage;
    if (nextPage) fill(this.footer, h("button", { onclick: () => this.loadMore() }, "Show more"));
    else if (this.length) fill(this.footer, `${count(this.length, "episode")} in all.`);
    else fill(this.footer, "No episode matches.");
  }

  showError(error) {
    fill(this.footer, notice("error", error.message));
  }

  save(openedRow) {
    savedList = {
      selectionJson: JSON.stringify(this.selection),
      loadedUpTo: this.loadedUpTo,
      nextPage: this.nextPage,
      rows: [...this.body.children],
      openedRow,
      scrollY,
    };
  }

  /** Takes the saved rows and the place in them, if they are of this selection. */
  restoreIfSaved() {
    const saved = savedList;
    savedList = null;
    if (this.isLoaded || saved?.selectionJson !== JSON.stringify(this.selection)) return;
    this.loadedUpTo = saved.loadedUpTo;
    fill(this.body, saved.rows);
    this.showEnd(saved.nextPage);
    saved.openedRow.querySelector("a").focus({ preventScroll: true });
    scrollTo(0, saved.scrollY);
  }
}

export function episodesView(route, run) {
  const selection = { run: run.name };
  for (const name of FILTERS) selection[name] = route[name];
  const isLanguage = run.kind === "language";
  const list = new EpisodeList(selection, isLanguage);
  const toolbar = region("div.toolbar", (labels) => filterControls(labels, selection, isLanguage));
  const holdings = h("span");
  const newsButton = h("button.inline", { id: "news", hidden: true }, "Show the new ones");
  const infoBar = h("div.toolbar", h("p.hint.grow", holdings, newsButton));
  if (!isReport) {
    const href = apiUrl("export", selection);
    infoBar.append(h("a.button", { href, download: true }, "Export JSONL"));
  }
  let newestId = null;

  async function reload() {
    newsButton.hidden = true;
    await list.reload(newestId);
  }
  newsButton.onclick = () => reload().catch((error) => list.showError(error));

  async function update() {
    const facets = await request("facets", { run: run.name });
    toolbar.show(facets.labels);
    fill(holdings, holdingsText(facets));
    newestId = facets.newest;
    list.restoreIfSaved();
    // Rows do not move under a reader, and a search does not start over by itself.
    const awaitsFirstRows = list.length === 0 && !selection.text;
    if (!list.isLoaded || awaitsFirstRows) await reload();
    else newsButton.hidden = newestId === list.loadedUpTo;
  }
  return { element: [toolbar, infoBar, list.element], update };
}

function holdingsText({ kept, removed, first, last }) {
  if (isReport) {
    return "A sample of groups: from all over the run, and held-out rows before and after.";
  }
  if (!kept) return "The run holds no episodes.";
  const steps = `${formatNumber(first)} to ${formatNumber(last)}`;
  let text = `The run holds ${count(kept, "episode")}, of steps ${steps}. `;
  if (removed) {
    text += `The ${formatNumber(removed)} before them were removed, as keep_episodes says. `;
  }
  return text;
}

function filterControls(labels, selection, isLanguage) {
  if (isReport) return null;
  const controls = [];
  if (isLanguage) {
    const placeholder = "Messages, tool calls, errors";
    controls.push(input("Search", "text", { type: "search", placeholder }));
  }
  controls.push(
    stepRange(),
    input("Reward from", "least", { step: "any" }),
    input("Reward to", "most", { step: "any" }),
    labelChoice("Set", "split", labels.split),
    labelChoice("Task", "task", labels.task),
    labelChoice("Role", "role", labels.role),
    labelChoice("End", "end", labels.end_reason),
    choice("Order", "order", ORDERS),
  );
  if (selection.row) {
    const href = addressWith({ row: null });
    controls.push(h("a.button", { href }, `Row ${Number(selection.row) + 1} ✕`));
  }
  if (FILTERS.some((name) => selection[name])) {
    const href = address({ view: "episodes", run: selection.run });
    controls.push(h("a.button", { href }, "Clear"));
  }
  return controls;
}

/** Returns a menu of the values that the run's episodes have, if they have any. */
function labelChoice(label, name, values = []) {
  if (!values.length) return null;
  return choice(label, name, [["", "All"], ...values]);
}

function episodeRow(episode, isLanguage) {
  const href = addressWith({ view: "group", id: episode.id });
  const label = `Step ${episode.step}, ${rowName(episode)}, episode ${episode.member + 1}`;
  const link = h("a", { href, "aria-label": label }, formatNumber(episode.step));
  function onclick({ target }) {
    // A click anywhere in the row opens the episode, unless it has selected text.
    const hasSelectedText = String(getSelection()) !== "";
    if (target !== link && !hasSelectedText) link.click();
  }

  const step = h("td", link);
  const reward = h("td", h("b", formatNumber(episode.reward)));
  const length = h("td", formatNumber(episode.length));
  const end = h("td", endChip(episode.end_reason));
  if (!isLanguage) return h("tr", { onclick }, step, h("td", episode.split), reward, length, end);

  const row = h("td", rowName(episode));
  const advantage = h("td", advantageLabel(episode.advantage));
  const prompt = h("td.text", h("div", endOfPrompt(episode.prompt ?? "")));
  const reply = h("td.text", h("div", episode.completion));
  return h("tr", { onclick }, step, row, reward, advantage, length, end, prompt, reply);
}

function endOfPrompt(prompt) {
  if (prompt.length <= PROMPT_CHARACTERS) return prompt;
  const fromWholeWord = prompt.slice(-PROMPT_CHARACTERS).replace(/^\S* /, " ");
  return `…${fromWholeWord}`;
}
