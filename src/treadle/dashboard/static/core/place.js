// Keeps the reader's place: the scroll position and the focus.
//
// Each entry of the browser's history remembers them, for Back and for a reload. They can be
// restored only once the view's data has come, so what is to be done waits in `pending`.

let pending = null;

export function rememberPlace() {
  // Until the page has filled, its place is not yet the reader's.
  if (pending) return;
  history.replaceState({ scrollY, focusedId: document.activeElement.id }, "");
}

/** Goes back to the place that this entry of the history remembers, or else to the view's top. */
export function arrive() {
  const place = history.state;
  if (place) {
    pending = () => {
      document.getElementById(place.focusedId)?.focus({ preventScroll: true });
      scrollTo(0, place.scrollY);
    };
  } else {
    scrollTo(0, 0);
    // A view marks the element that the user has come for.
    focusWhenLoaded("[data-arrival]");
  }
}

export function focusWhenLoaded(selector) {
  pending = () => {
    const element = document.querySelector(selector);
    element?.focus({ preventScroll: true });
    element?.scrollIntoView({ block: "nearest" });
  };
}

/** Does what has waited for the view's data. */
export function settle() {
  const action = pending;
  pending = null;
  action?.();
}

export function startKeepingPlace() {
  history.scrollRestoration = "manual";
  addEventListener("beforeunload", rememberPlace);
}
