// The table of views. Each is a function from the route, and a run or all runs, to a description.

import { compareView } from "compare";
import { episodesView } from "episodes";
import { evaluationsView } from "evaluations";
import { groupView } from "group";
import { overviewView } from "overview";
import { repliesView } from "replies";
import { runsView } from "runs";
import { timeView } from "time";

// A view with a `title` has a tab, perhaps only for one `kind` of run. Another names its `tab`.
export const VIEWS = {
  runs: { describe: runsView, title: "Runs" },
  compare: { describe: compareView, title: "Compare" },
  overview: { describe: overviewView, isOfRun: true, title: "Overview" },
  replies: { describe: repliesView, isOfRun: true, title: "Replies", kind: "language" },
  episodes: { describe: episodesView, isOfRun: true, title: "Episodes" },
  group: { describe: groupView, isOfRun: true, tab: "episodes" },
  evaluations: { describe: evaluationsView, isOfRun: true, title: "Evaluations" },
  time: { describe: timeView, isOfRun: true, title: "Time" },
};
