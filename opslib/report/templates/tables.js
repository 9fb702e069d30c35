// Makes each table sortable, and each long one searchable and folded. Safe to run more than once.
for (const table of document.querySelectorAll("table.ops-table:not([data-ready])")) {
  table.dataset.ready = "";
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator("en", { numeric: true });

  for (const header of rows.length > 2 ? headers : []) {
    const text = (row) => row.cells[header.cellIndex].textContent;
    const number = (row) => Number(text(row).replaceAll(",", "")) || 0;
    const compare = header.classList.contains("ops-n")
      ? (a, b) => number(a) - number(b)
      : (a, b) => collator.compare(text(a), text(b));
    header.tabIndex = 0;
    header.addEventListener("keydown", (event) => event.key === "Enter" && header.click());
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...rows].sort((a, b) => sign * compare(a, b)));
    });
  }

  const count = table.closest(".ops-part").querySelector(".ops-rows");
  if (count) {
    const total = count.textContent;
    const more = document.createElement("button");
    const fold = (folded) => {
      table.classList.toggle("ops-folded", folded);
      more.hidden = !folded;
    };
    more.textContent = `Show ${rows.length} rows`;
    more.addEventListener("click", () => fold(false));
    table.parentElement.after(more);
    fold(rows.length > 25 && !("unfolded" in count.closest(".ops-part").dataset));
    // A report with findings has one search box, which covers rows that these tables omit.
    if (document.getElementById("findings-table")) continue;

    const search = document.createElement("input");
    Object.assign(search, { type: "search", placeholder: "Search", ariaLabel: "Search this table" });
    search.addEventListener("input", () => {
      fold(false);
      const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      for (const row of rows) {
        const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
        row.hidden = !words.every((word) => text.includes(word));
      }
      const matches = rows.filter((row) => !row.hidden).length;
      count.textContent = words.length ? `${matches} of the ${rows.length} rows shown` : total;
    });
    count.after(search);
  }
}
