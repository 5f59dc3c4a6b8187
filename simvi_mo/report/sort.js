const collator = new Intl.Collator(undefined, { numeric: true });
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = header.closest("table").tBodies[0];
    const rows = [...body.rows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
      if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // gaps go last either way
      return sign * (a.dataset.number ? a.dataset.number - b.dataset.number : collator.compare(a.textContent, b.textContent));
    });
    body.append(...rows);
  });
}
