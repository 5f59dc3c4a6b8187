// The search box, and the view of one feature: its maps, and its rows of every table.
const MATCHES_LISTED = 10;
const box = document.querySelector("input[type=search]");
const maps = Maps.load(contents.cells);
let shown = null;

// Each outcome's features, and then whatever else the tables name, such as motifs and target genes.
const entries = tables.then((all) => {
  const found = [];
  const seen = new Set();
  for (const { columns, outcome } of [
    ...all.filter((table) => table.lists_features),
    ...all.filter((table) => table.outcome === null),
  ])
    for (const { levels } of columns.filter((column) => column.key))
      for (const name of levels) {
        if (outcome !== null || !seen.has(name)) found.push({ name, outcome, lower: name.toLowerCase() });
        seen.add(name);
      }
  return found;
});

async function search() {
  const all = await entries;
  const typed = box.value.trim();
  const query = typed.toLowerCase();
  const closeness = ({ name, lower }) => (name === typed ? 0 : lower === query ? 1 : lower.startsWith(query) ? 2 : 3);
  const matches = query ? all.filter(({ lower }) => lower.includes(query)) : [];
  matches.sort((first, second) => closeness(first) - closeness(second));
  const several = contents.outcomes.length > 1;
  const links = matches
    .slice(0, MATCHES_LISTED)
    .map(({ name, outcome }) =>
      featureLink(name, outcome, several && outcome !== null ? `${name} (${outcome})` : name),
    );
  const rest = matches.length - links.length;
  byId("matches").replaceChildren(...links, rest ? `and ${asText(rest)} more` : "");
  if (matches.length) return show(matches[0]);
  if (!query) return;
  byId("matches").textContent =
    `Nothing here is named like “${typed}”. Features have the names that the input gave them.`;
  [byId("feature").hidden, shown] = [true, null];
}

function rowsNaming(table, name) {
  const keys = table.columns.filter((column) => column.key).map(({ codes, levels }) => [codes, levels.indexOf(name)]);
  const held = keys.filter(([, code]) => code >= 0);
  return held.length ? rowsWhere(table.n_rows, (row) => held.some(([codes, code]) => codes[row] === code)) : [];
}

async function show(entry) {
  const { name, outcome } = (shown = entry);
  const packed = contents.outcomes.find((each) => each.name === outcome);
  const map = packed?.maps.find((each) => each.name === name);
  const ofMap = map ? [unpack(map.codes), unpackColumn(packed.types), unpack(packed.flagged)] : [];
  const [all, drawn, codes, types, flagged] = await Promise.all([tables, maps, ...ofMap]);
  if (shown !== entry) return; // a later keystroke has taken over
  const related = all
    .filter((table) => [outcome, null].includes(table.outcome))
    .map((table) => [table, rowsNaming(table, name)]);
  const [features, [own] = []] = related.find(([table]) => table.lists_features) ?? [];
  const of = (column) => valueOf(columnOf(features, column), own);
  const tested = features && of("qval") !== undefined ? `, q = ${asPValue(of("qval"))}`.replace("= <", "<") : "";
  const remark = features ? ` ${outcome}: ${of("call")}${tested}` : "";
  byId("feature")
    .querySelector("h3")
    .replaceChildren(name, element("span", { className: "muted" }, remark));
  byId("results").replaceChildren(
    ...related
      .filter(([table, rows]) => rows.length && !table.lists_features)
      .map(([table, rows]) => {
        const telling = ({ name: heading, levels, codes }) =>
          heading !== "feature" && rows.some((row) => codes[row] < levels.length);
        return element(
          "div",
          { className: "table" },
          ...new TableView(table, table.columns.filter(telling), rows).parts,
        );
      }),
  );
  byId("unmapped").textContent = map ? "" : (packed?.unmapped ?? "");
  [byId("feature").hidden, byId("maps").hidden] = [false, !map];
  if (!map) return;
  const count = drawn.cells.x.length;
  const measured = map.measured && { limits: map.measured, codes: codes.subarray(count) };
  const [byType, rows] = related.find(([table]) => table.lists_types) ?? [null, []];
  const drivers = Object.fromEntries(
    rows.map((row) => ["cell_type", "driver"].map((column) => valueOf(columnOf(byType, column), row))),
  );
  const type = entry.type ?? (of("call") === "response" ? of("cell_type") : undefined);
  drawn.show(
    { name, types, flagged, unit: packed.unit, measured, effect: { limits: map.effect, codes } },
    type,
    drivers,
  );
}

box.addEventListener("input", search);
document.addEventListener("click", async (event) => {
  const { feature, outcome, type } = event.target.dataset ?? {};
  if (feature === undefined) return;
  const known = outcome ?? (await entries).find((entry) => entry.name === feature).outcome;
  if (!event.target.closest("#matches")) {
    box.value = feature;
    byId("matches").replaceChildren();
  }
  show({ name: feature, outcome: known, type });
});
for (const link of document.querySelectorAll("figcaption a"))
  link.onclick = () => (link.href = link.closest("figure").querySelector("img").src);

if (contents.opening) await show(contents.opening);
await tables;
document.body.dataset.ready = "";
// Figures wait until the page can be used. They then load in turn, so that all are there to print.
for (const image of document.images) {
  image.loading = "eager";
  if (!image.complete) await new Promise((done) => (image.onload = image.onerror = done));
}
