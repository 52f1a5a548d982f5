// Making and giving up reservations.

import { now, post, remove } from "../api.js";
import { ask, field, select } from "../dialog.js";
import { h } from "../dom.js";
import { localText, moment } from "../format.js";
import { isOperator } from "../session.js";

async function reserve({ node, what, amount, start, end, name, maintenance }) {
  const seconds = (text) => new Date(text).getTime() / 1000;
  const made = await post("/reservations", {
    name: name.trim() || null,
    hosts: node.trim() ? [node.trim()] : [],
    starts_at: seconds(start),
    ends_at: seconds(end),
    [what]: what === "count" ? 1 : Number(amount),
    access: maintenance ? [] : null,
  });
  const inTheWay = made.in_the_way.slice(0, 10).join(", ");
  const said = `Booked ${made.name} on ${made.claims[0].node}, from ${moment(made.starts_at)} to ${moment(made.ends_at)}.`;
  return inTheWay ? `${said} These jobs may still be there then, and are left alone: ${inTheWay}.` : said;
}

/** `track` is the node that was pointed at, if any. `tracks` are those to suggest. */
export function book(tracks, track, start = now(), end = start + 3600) {
  const hasGpus = (track ? [track] : tracks).some((each) => each.gpus);
  const kinds = [
    ["gpus", "GPUs"],
    ["cpus", "CPUs"],
    ["count", "The whole machine"],
  ].slice(track && !hasGpus ? 1 : 0);
  const time = (name, at) =>
    h("input", { name, type: "datetime-local", required: true, value: localText(at).slice(0, 16) });

  function onchange({ target }) {
    target.form.amount.disabled = target.form.what.value === "count";
  }

  ask({
    title: track ? `Book on ${track.node}` : "Book a machine or a GPU",
    content: h(
      ".fields",
      { onchange },
      field("What", select("what", kinds, hasGpus ? "gpus" : "count")),
      field(
        "How many",
        h("input", { name: "amount", type: "number", min: 1, required: true, value: 1, disabled: !hasGpus }),
      ),
      field("From", time("start", start)),
      field("Until", time("end", end)),
      field("Node", h("input", { name: "node", list: "nodes", placeholder: "Any", value: track?.node })),
      field("Name", h("input", { name: "name", placeholder: "Optional", maxlength: 64 })),
      h(
        "datalist",
        { id: "nodes" },
        tracks.map((each) => h("option", { value: each.node })),
      ),
      isOperator() &&
        h("label.check", h("input", { name: "maintenance", type: "checkbox" }), "Maintenance: let no job in"),
    ),
    confirm: "Book",
    action: reserve,
  });
}

export function giveUp({ name }) {
  ask({
    title: `Give up ${name}?`,
    content: h("p", "Its room goes back to everyone."),
    confirm: "Give it up",
    dismiss: "Keep it",
    isDanger: true,
    action: () => remove(`/reservations/${encodeURIComponent(name)}`).then(() => `Gave up ${name}.`),
  });
}
