// All that the user has chosen is in the page's address, so that a link or a reload shows the same.

import { rememberPlace } from "place";
import { redraw } from "redraw";

// These parameters can repeat: the runs that are ticked, and the sections that are unfolded.
const LISTS = ["with", "open"];

/** Returns the view and its parameters. */
export function currentRoute() {
  const [view, query] = location.hash.slice("#/".length).split("?");
  const parameters = new URLSearchParams(query);
  const route = { ...Object.fromEntries(parameters), view };
  for (const name of LISTS) route[name] = parameters.getAll(name);
  return route;
}

/** Returns a query in which a list is a repeated parameter, and empty values are left out. */
export function queryString(parameters) {
  const query = new URLSearchParams();
  for (const [name, valueOrList] of Object.entries(parameters)) {
    for (const value of [valueOrList].flat()) {
      if (value !== "" && value !== null && value !== undefined) query.append(name, value);
    }
  }
  return query.toString();
}

/** Returns the address of a view. The runs that are ticked stay so. */
export function address({ view, ...parameters }) {
  return `#/${view}?${queryString({ with: currentRoute().with, ...parameters })}`;
}

/** Returns the present address with some parameters changed. A null removes one. */
export function addressWith(changes) {
  return address({ ...currentRoute(), ...changes });
}

/** Goes to an address. The page is drawn at once, so that a click which follows sees the change. */
export function goTo(newAddress) {
  rememberPlace();
  history.pushState(null, "", newAddress);
  redraw();
}

export function navigate(changes) {
  goTo(addressWith(changes));
}

/** Changes the address without giving the browser's Back button a further stop. */
export function amend(changes) {
  history.replaceState(history.state, "", addressWith(changes));
  redraw();
}

/** Returns a list with a value taken out, or put in at the end. */
export function listWith(values, value, isIncluded) {
  const others = values.filter((other) => other !== value);
  return isIncluded ? [...others, value] : others;
}

/** Follows a plain click on a link within the page. Other clicks are left to the browser. */
export function followLink(event) {
  const link = event.target.closest?.('a[href^="#/"]');
  const hasModifier = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || hasModifier) return;
  event.preventDefault();
  goTo(link.getAttribute("href"));
}
