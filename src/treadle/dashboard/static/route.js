// All that the page shows is in its address, so that a link shows the same.

/** Returns the view and its parameters. Only `with`, the runs to compare, can repeat. */
export function currentRoute() {
  const [view, query] = location.hash.slice("#/".length).split("?");
  const parameters = new URLSearchParams(query);
  return {
    ...Object.fromEntries(parameters),
    with: parameters.getAll("with"),
    view: view || "overview",
  };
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

export function address({ view, ...parameters }) {
  return `#/${view}?${queryString(parameters)}`;
}

/** Returns the present address with some parameters changed. A null removes one. */
export function addressWith(changes) {
  return address({ ...currentRoute(), ...changes });
}

export function navigate(changes) {
  location.hash = addressWith(changes);
}
