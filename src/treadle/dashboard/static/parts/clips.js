// The films of a control run's episodes.

import { fileUrl } from "api";
import { h } from "dom";
import { capitalised, formatNumber, formatSteps } from "format";
import { card } from "widgets";

const MAX_CLIPS = 8;

export function clipGallery(run, clips) {
  // Clips are thinned counting back from the last. That of step 0 and those of no step all stay.
  const stride = Math.ceil(clips.length / MAX_CLIPS);
  const figures = [];
  for (const [index, clip] of clips.entries()) {
    const fromLast = clips.length - 1 - index;
    if (!clip.step || fromLast % stride === 0) figures.push(clipFigure(run, clip));
  }
  let hint = "The first episode of an evaluation.";
  if (!figures.length) {
    hint = "There are none. Train with --video, or run: treadle eval RUN --video";
  }
  return card("Clips", hint, h("div.clips", figures));
}

function clipFigure(run, { name, step, score }) {
  const title = step === null ? name : capitalised(formatSteps(step));
  const note = score !== null && `, whose mean held-out return is ${formatNumber(score)}`;
  const caption = h("figcaption", h("b", title), note);
  return h("figure", { key: name }, clipPlayer(run, name, title), caption);
}

export function clipPlayer(run, name, title) {
  const src = fileUrl(run.name, name);
  if (name.endsWith(".mp4")) return h("video", { src, controls: true, loop: true, muted: true });
  return h("img", { src, alt: `An episode: ${title}`, loading: "lazy" });
}
