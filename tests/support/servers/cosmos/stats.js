// Counters since the server started: all requests, and more detail by container name.

const COUNTERS = [
  ...["requests", "pointReads", "queries", "batches", "rowsRead", "bytesRead"],
  ...["rowsCreated", "bytesCreated", "rowsReplaced", "bytesReplaced", "rowsDeleted"],
];

const totals = { requests: 0, containers: {} };

function addCounts(container, amounts) {
  totals.containers[container] ??= Object.fromEntries(COUNTERS.map((name) => [name, 0]));
  for (const [name, amount] of Object.entries(amounts)) totals.containers[container][name] += amount;
}

/** Count a committed write. A patch, or an upsert of a stored row, counts as a replace. */
function addWrite(container, status, row) {
  if (status === 204) return addCounts(container, { rowsDeleted: 1 });
  const bytes = Buffer.byteLength(JSON.stringify(row));
  if (status === 201) return addCounts(container, { rowsCreated: 1, bytesCreated: bytes });
  return addCounts(container, { rowsReplaced: 1, bytesReplaced: bytes });
}

/** Count a request and, if it reads rows, the bytes of its response. */
function addRequest(req, res) {
  totals.requests += 1;
  const [, container, isAboutRows] = /\/colls\/([^/]+)(\/docs)?/.exec(req.url) ?? [];
  if (!container) return;
  addCounts(container, { requests: 1 });
  if (!isAboutRows || (req.method !== "GET" && !req.headers["x-ms-documentdb-isquery"])) return;
  const end = res.end.bind(res);
  res.end = (text = "") => {
    addCounts(container, { bytesRead: Buffer.byteLength(text) });
    return end(text);
  };
}

module.exports = { addCounts, addRequest, addWrite, totals };
