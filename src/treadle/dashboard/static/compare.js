// Several runs on one chart, and the settings in which they differ.

import { ask } from "api";
import { band, colour, key, line, plot, style } from "charts";
import { card, fill, h, problems, region, table } from "dom";
import { figure } from "format";
import { choice, toggle } from "route";

const BY_DEFAULT = 12;
const AXES = { step: "Step", time: "Seconds of training", tokens: "Sampled tokens, or environment steps" };

/** Until some are chosen: the runs that train the same model, or in the same environment. */
export function comparedRuns(route, run, runs) {
  const kin = ({ subject, algorithm }) => subject === run.subject && (algorithm === "sft") === (run.algorithm === "sft");
  const alike = runs.filter((own) => kin(own) && own.name !== run.name);
  const chosen = route.with.length ? route.with : [run, ...alike].slice(0, BY_DEFAULT).map(({ name }) => name);
  return runs.map(({ name }) => name).filter((name) => chosen.includes(name));
}

export function compare(route, run, runs) {
  const axis = Object.hasOwn(AXES, route.axis) ? route.axis : "step";
  const asked = { run: comparedRuns(route, run, runs), metric: route.metric, axis, seeds: route.seeds, fit: route.fit === "true" };
  const [damage, legend, hint, drawing] = [problems(), h("ul.legend"), h("p.hint"), plot("The runs, compared")];
  const toolbar = region("div.toolbar", ({ metric, metrics }) => [
    choice("Metric", "metric", metrics, metric),
    choice("By", "axis", [["step", "Step"], ["time", "Time"], ["tokens", "Tokens"]], axis),
    toggle("Group seeds", "seeds", true),
    toggle("Fit and extrapolate", "fit"),
    h("span.hint", "Tick the runs in the list."),
  ]);
  const [fits, differences] = [region("div.stack", fitTable), region("div.stack", differenceTable)];
  return {
    element: [damage, toolbar, h("section.card.tall", h("header", legend), drawing, hint), fits, differences],
    async update() {
      const { lines, metric, metrics, ...answer } = await ask("compare", asked);
      damage.show(answer.problems);
      toolbar.show({ metric, metrics });
      fill(legend, lines.map(({ name, y }, place) => key(colour(place), name, figure(y.at(-1)))));
      const hasSeeds = lines.some(({ seeds }) => seeds.length);
      fill(hint, hasSeeds && "A band is the 95% confidence interval of the mean over runs, as far as all of them got.");
      drawing.draw(lines.flatMap(traces), {
        xaxis: { title: { text: AXES[axis] } },
        hovermode: "closest",
        uirevision: "kept",
        annotations: lines.flatMap(extrapolationLabel),
      });
      fits.show(route.fit === "true" ? lines.map(({ name, fit }) => ({ name, fit })) : []);
      differences.show(answer);
    },
  };
}

function traces(own, place) {
  const shade = colour(place);
  const thin = (curve, name, more) => ({ ...line({ ...curve, name }, shade), mode: "lines", ...more });
  const seed = { opacity: 0.3, line: { color: shade, width: 1 } };
  const fitted = (dash) => ({ line: { color: shade, width: 1.5, dash } });
  return [
    ...band(own, shade),
    ...own.seeds.map((curve, number) => thin(curve, own.runs[number], seed)),
    line(own, shade),
    ...(own.fit ? [thin(own.fit.seen, "fit", fitted("dot")), thin(own.fit.beyond, "extrapolated", fitted("dash"))] : []),
  ];
}

function extrapolationLabel({ fit }, place) {
  const looks = { text: "extrapolated", showarrow: false, xanchor: "right", yanchor: "bottom", bgcolor: style("card") };
  return fit ? [{ ...looks, x: fit.beyond.x.at(-1), y: fit.beyond.y.at(-1), yshift: 3, font: { color: colour(place) } }] : [];
}

function fitTable(lines) {
  const verdict = (fit) => (fit.is_past_middle ? "It is past its middle." : "It has not reached its middle, so the ceiling is a guess.");
  const cells = ({ name, fit }) =>
    fit ? [name, ...[fit.start, fit.ceiling, fit.middle, fit.steepness].map(figure), verdict(fit)]
      : [name, "", "", "", "", "Too few points for a fit."];
  const hint = "ScaleRL's sigmoid: start + (ceiling − start) / (1 + (middle / x)^steepness). Dashes are not measurements.";
  return lines.length > 0 && card("Fit", hint, table(["", "Start", "Ceiling", "Middle", "Steepness", ""], lines.map(cells)));
}

function differenceTable({ runs, differences }) {
  const rows = Object.entries(differences).map(([name, values]) => [h("b", name), ...values.map((own) => own ?? "–")]);
  return card("Settings that differ", !rows.length && "None.", rows.length > 0 && table(["", ...runs], rows));
}
