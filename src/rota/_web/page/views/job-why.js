// What each node makes of a job: why it waits, or why it went where it did.

import { h } from "../dom.js";
import { counted, moment, number, spaced, sum } from "../format.js";
import { badge, card, figure, meter, muted, row, table } from "../parts.js";
import { nodeLinks } from "./job-words.js";

const REMARKS = {
  newcomer: "its user's first job, so it goes ahead",
  brief: "known to be brief, so it goes ahead",
  overdue: "overdue, so it goes ahead",
};

export function rankText({ place, of, remark, promised_at }) {
  const more = [remark && `is ${REMARKS[remark] ?? remark}`, promised_at && `is promised ${moment(promised_at)}`];
  return `${[`It is number ${number(place)} of ${number(of)} in the queue`, ...more.filter(Boolean)].join(", and ")}.`;
}

export function placementCard({ nodes, placed_at, priority, blocker, tally }) {
  if (!nodes.length || !(placed_at || (priority && !blocker))) return null;
  const best = Math.max(...nodes.map((node) => node.score ?? 0));
  const isScored = nodes.some((node) => node.score !== null);
  const alike = Map.groupBy(nodes, (node) => (node.score === null ? node.text : node));
  const rows = [...alike.values()].map((group) => {
    const names = h(
      "td.names",
      nodeLinks(
        group.map((node) => node.node),
        6,
      ),
    );
    return row(
      group[0].node,
      names,
      badge(fit(group[0])),
      because(group[0]),
      ...(isScored ? [score(group[0], best)] : []),
    );
  });
  const total = sum(Object.values(tally));
  const counts = Object.entries(tally).map(([reason, count]) => `${number(count)} ${spaced(reason)}`);
  return card(
    placed_at ? "Why it went there" : "Why it waits",
    muted(placed_at ? `The nodes at ${moment(placed_at)}` : "The nodes now"),
    table("Nodes", ["Node", "Verdict", "Because it", ...(isScored ? [">Score"] : [])], rows),
    total > nodes.length && h("p.caption", `Of ${counted(total, "node")}: ${counts.join(", ")}.`),
    nodes.some((node) => node.assumed.length) &&
      h("p.caption", "* rests on an assumed value, since it was not measured."),
  );
}

const fit = (node) => (node.chosen ? "chosen" : node.reason === null ? "fits" : node.never ? "never" : "not now");

function because({ text, terms, assumed }) {
  const each = Object.entries(terms).map(
    ([name, value]) => `${spaced(name)} ${value.toFixed(2)}${assumed.includes(name) ? "*" : ""}`,
  );
  return h("td.wordy", text, each.length > 0 && h(".caption", each.join(" · ")));
}

function score({ score }, best) {
  return figure(score !== null && h(".score", meter([["active", score]], best), score.toFixed(3)));
}
