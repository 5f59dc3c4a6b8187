// Tables of any length. Sorting and filters work on all rows, of which only the first are in the page.
const ROWS_AT_ONCE = 50;
const SHORT_TABLE = 25;
const columnOf = (table, name) => table.columns.find((column) => column.name === name);
const valueOf = (column, row) => column.levels[column.codes[row]];
const collator = new Intl.Collator(undefined, { numeric: true });

function rowsWhere(count, passes) {
  const rows = [];
  for (let row = 0; row < count; row++) if (passes(row)) rows.push(row);
  return rows;
}

function sortedRows(rows, { levels, codes, numeric }, sign) {
  const order = [...levels.keys()];
  if (!numeric) order.sort((first, second) => collator.compare(levels[first], levels[second]));
  const ranks = new Int32Array(levels.length + 1).fill(levels.length); // gaps go last either way
  order.forEach((level, rank) => (ranks[level] = sign * rank));
  return rows.toSorted((first, second) => ranks[codes[first]] - ranks[codes[second]]);
}

class TableView {
  // With `rows`, it shows only those, in full and without filters.
  constructor(table, columns, rows = null) {
    Object.assign(this, { table, columns, fixedRows: rows, sorting: null, filters: [] });
    this.body = element("tbody");
    this.footer = element("p");
    const head = element("tr", {}, ...columns.map((column) => this.header(column)));
    this.scroll = element("div", { className: "scroll" }, element("table", {}, element("thead", {}, head), this.body));
    const controls = rows ? [] : columns.filter((column) => column.filter).map((column) => this.filter(column));
    const caption = element("p", {}, rows ? table.lookup_caption : table.caption);
    this.parts = [caption, element("div", { className: "controls" }, ...controls), this.scroll, this.footer];
    this.refresh();
  }

  header(column) {
    // A real button would be left out where a printed table repeats its header.
    const button = element("span", { role: "button", tabIndex: 0 }, column.header);
    const header = element("th", { className: column.numeric ? "number" : "" }, button);
    header.addEventListener("keydown", (event) => event.key === "Enter" && header.click());
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      this.sorting = [column, sign];
      this.refresh();
    });
    return header;
  }

  filter(column) {
    const select = element("select", { onchange: () => this.refresh() });
    fillChoice(select, "any", column.levels);
    this.filters.push([column, select]);
    return element("label", {}, `${column.header} `, select);
  }

  refresh() {
    const chosen = this.filters.map(([{ codes }, select]) => [codes, +select.value]).filter(([, code]) => code >= 0);
    const passes = (row) => chosen.every(([codes, code]) => codes[row] === code);
    this.rows = this.fixedRows ?? rowsWhere(this.table.n_rows, passes);
    if (this.sorting) this.rows = sortedRows(this.rows, ...this.sorting);
    this.scroll.classList.toggle("short", this.rows.length <= SHORT_TABLE);
    this.body.replaceChildren();
    this.scroll.scrollTop = 0;
    this.extend(ROWS_AT_ONCE);
  }

  extend(count) {
    const start = this.body.rows.length;
    this.body.append(...this.rows.slice(start, start + count).map((row) => this.line(row)));
    const shown = this.body.rows.length;
    const more = element("button", { onclick: () => this.extend(Math.min(2 * shown, 1000)) }, "Show more");
    this.footer.replaceChildren(
      ...(shown < this.rows.length ? [`${asText(shown)} of ${asText(this.rows.length)} rows. `, more, " "] : []),
      this.rows.length ? "" : "No row matches. ",
      this.fixedRows ? "" : this.table.whole,
    );
  }

  line(row) {
    const line = element("tr");
    for (const { levels, codes, numeric, key, name } of this.columns) {
      const text = (/^[pq]val$/.test(name) ? asPValue : asText)(levels[codes[row]]);
      const content = key && text ? featureLink(text, this.table.outcome) : text;
      if (key && text && this.table.lists_types) content.dataset.type = valueOf(columnOf(this.table, "cell_type"), row);
      line.append(element("td", { className: numeric ? "number" : text.length > 30 ? "long" : "" }, content));
      if (name === "call" && contents.doubtful.includes(text)) line.className = "doubtful";
    }
    return line;
  }
}

const tables = Promise.all(
  contents.tables.map(async (table, at) => {
    const loaded = { ...table, columns: await Promise.all(table.columns.map(unpackColumn)) };
    document.getElementById(`table-${at}`).append(...new TableView(loaded, loaded.columns).parts);
    return loaded;
  }),
);
