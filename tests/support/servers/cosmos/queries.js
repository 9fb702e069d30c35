// Queries whose cost is proportional to their rows. Stock sorts the whole container for every page.

const { gateways } = require("./gateway");
const { buildQueryPlan, restoreQueryText, runGatewayQuery } = require("./gateway-queries");
const { RowIndex, getNextPositions } = require("./row-index");
const { fail, getPartition, override, readJson } = require("./stock");
const stats = require("./stats");

const DEFAULT_PAGE_SIZE = 100;
const MAX_PAGE_SIZE = 2500; // when the client leaves the size to the server
const MAX_EXAMINED_ROWS = 5000; // a page may be short or empty and still continue, as on the service
const CHUNK_SIZE = 250; // the stock evaluator takes time quadratic in its input

const PLAIN_COUNT = /^\s*SELECT VALUE COUNT\(1\) FROM\b/i;
const LATEST_ROWS = /^SELECT TOP (\d+) .* ORDER BY c\._ts DESC$/;
const NEEDS_ALL_ROWS = /\b(ORDER|TOP|OFFSET|JOIN|COUNT|SUM|MIN|MAX|AVG)\b/i;
const SIMPLE_QUERY =
  /^SELECT (?:TOP (?<top>\d+) )?(?<select>\*|VALUE COUNT\(1\)|c\.\w+(?:, c\.\w+)*) FROM c(?: WHERE c\.(?<field>\w+) IN \((?<names>@\w+(?:, @\w+)*)\))?(?<order> ORDER BY c\._ts DESC)?$/;

override("query-documents", async ({ req, res, params, container }) => {
  const body = await readJson(req);
  if (!container.read()) return fail(res, 404, "no container");
  const gateway = gateways.get(params.dbId);
  const pageSize = Number(req.headers["x-ms-max-item-count"] ?? DEFAULT_PAGE_SIZE);
  const token = JSON.parse(req.headers["x-ms-continuation"] ?? "null");
  let page;
  try {
    const text = gateway ? restoreQueryText(body.query) : body.query;
    const shape = parseSimpleQuery(text);
    if (gateway && req.headers["x-ms-cosmos-is-query-plan-request"]) return buildQueryPlan(shape, text);
    const request = { text, parameters: body.parameters ?? [], partition: getPartition(req), shape };
    const query = new (shape ? SimpleQuery : GeneralQuery)(container.documents, request);
    const state = gateway?.getContainer(params.collId);
    page = gateway
      ? runGatewayQuery({ gateway, state, query, req, res, pageSize, token })
      : query.getPage(pageSize, token);
  } catch (error) {
    return fail(res, 400, error.message);
  }
  if (!page.result) return page;
  if (page.continuation) res.setHeader("x-ms-continuation", JSON.stringify(page.continuation));
  stats.addCounts(params.collId, { queries: 1, rowsRead: page.result.length });
  return { Documents: page.result, _count: page.result.length };
});

/** The index selects the candidates, and a subclass's `evaluateRows` filters and projects them. */
class Query {
  constructor(documents, { text, parameters, partition, shape }) {
    Object.assign(this, { documents, text, parameters, partition, shape });
    this.index = RowIndex.of(documents);
    this.getRow = (position) => this.index.getRow(position);
  }

  /** `filters` holds [field, values] pairs that every matching row satisfies. */
  selectCandidates(filters) {
    const { documents, partition, index } = this;
    if (partition !== undefined) filters.push([documents._getPartitionKeyPath()[0], [partition]]);
    const choices = filters.map(([field, values]) => index.findPositions(field, values));
    const countPositions = (lists) => lists.reduce((sum, list) => sum + list.length, 0);
    this.candidates = choices.sort((a, b) => countPositions(a) - countPositions(b))[0] ?? [index.all];
  }

  getPage(pageSize, token) {
    if (PLAIN_COUNT.test(this.text)) return { result: [this.countRows()] };
    const [, top] = LATEST_ROWS.exec(this.text) ?? [];
    if (top) return { result: this.getLatestRows(Number(top)) };
    if (!this.shape && NEEDS_ALL_ROWS.test(this.text)) {
      const paging = { maxItemCount: pageSize, continuation: token };
      return this.evaluatePositions(this.getPositions(0, Infinity), paging);
    }
    return this.scanPage(token?.from ?? 0, pageSize > 0 ? pageSize : MAX_PAGE_SIZE);
  }

  countRows() {
    const positions = this.getPositions(0, Infinity);
    let total = 0;
    for (let offset = 0; offset < positions.length; offset += CHUNK_SIZE) {
      total += this.evaluatePositions(positions.slice(offset, offset + CHUNK_SIZE)).result[0];
    }
    return total;
  }

  getLatestRows(top) {
    const getTimestamp = (position) => this.getRow(position)?._ts ?? 0;
    const positions = this.getPositions(0, Infinity).sort((a, b) => getTimestamp(b) - getTimestamp(a));
    const result = [];
    for (let offset = 0; offset < positions.length && result.length < top; offset += CHUNK_SIZE) {
      result.push(...this.evaluatePositions(positions.slice(offset, offset + CHUNK_SIZE)).result);
    }
    return result.slice(0, top);
  }

  /** One page, in creation order. */
  scanPage(from, pageSize) {
    const result = [];
    for (let examined = 0; result.length < pageSize && examined < MAX_EXAMINED_ROWS; ) {
      const positions = this.getPositions(from, Math.min(CHUNK_SIZE, pageSize - result.length));
      if (!positions.length) break;
      result.push(...this.evaluatePositions(positions).result);
      examined += positions.length;
      from = positions.at(-1) + 1;
    }
    return { result, continuation: this.getPositions(from, 1).length ? { from } : null };
  }

  getPositions(from, count) {
    return getNextPositions(this.candidates, from, count);
  }

  evaluatePositions(positions, paging = {}) {
    const { documents, partition } = this;
    const isInScope = (row) => partition === undefined || documents._getPartition(row) === partition;
    return this.evaluateRows(positions.map(this.getRow).filter((row) => row && isInScope(row)), paging);
  }
}

/** Any query, on the stock evaluator. */
class GeneralQuery extends Query {
  constructor(documents, request) {
    super(documents, request);
    this.compiled = documents._getQuery(this.text);
    const condition = this.compiled.ast.body.where?.condition;
    // A joined name does not refer to a row.
    this.selectCandidates(/\bJOIN\b/i.test(this.text) ? [] : findEqualities(condition, this.parameters));
  }

  evaluateRows(rows, paging) {
    return this.compiled.exec(rows, { parameters: this.parameters, ...paging });
  }
}

/** A SIMPLE_QUERY. The stock evaluator would take CPU time from the client that is measured. */
class SimpleQuery extends Query {
  constructor(documents, request) {
    super(documents, request);
    const { field, names } = this.shape;
    const parameters = new Map(this.parameters.map(({ name, value }) => [name, value]));
    this.values = new Set(names.map((name) => parameters.get(name)));
    this.selectCandidates(field ? [[field, [...this.values]]] : []);
  }

  evaluateRows(rows) {
    const { field, isCount, fields } = this.shape;
    const matches = field ? rows.filter((row) => this.values.has(row[field])) : rows;
    if (isCount) return { result: [matches.length] };
    const projectRow = (row) => Object.fromEntries(fields.map((name) => [name, row[name]]));
    return { result: fields ? matches.map(projectRow) : matches };
  }
}

function parseSimpleQuery(text) {
  const { top, select, field, names, order } = SIMPLE_QUERY.exec(text)?.groups ?? {};
  if (!select || !top !== !order) return null;
  return {
    select,
    field,
    top: top ? Number(top) : null,
    isCount: select.startsWith("VALUE"),
    fields: select.startsWith("c.") ? select.split(", ").map((name) => name.slice(2)) : null,
    names: names?.split(", ") ?? [],
  };
}

/** [field, values] for each `c.f = x`, `c.f IN (...)` or `ARRAY_CONTAINS(@x, c.f)` that must hold. */
function findEqualities(node, parameters) {
  if (node?.operator === "AND") {
    return [node.left, node.right].flatMap((side) => findEqualities(side, parameters));
  }
  const getConstant = (term) =>
    term.type === "parameter_name"
      ? parameters.find(({ name }) => name === term.name)?.value
      : term.type.endsWith("_constant")
        ? term.value
        : undefined;
  let member, values;
  if (node?.operator === "=") {
    [member, values] = [node.left, [getConstant(node.right)]];
  } else if (node?.type === "scalar_in_expression") {
    [member, values] = [node.value, node.list.map(getConstant)];
  } else if (node?.name?.name === "ARRAY_CONTAINS") {
    [member, values] = [node.arguments[1], getConstant(node.arguments[0])];
  }
  const field = getTopLevelField(member);
  const isScalar = (value) => ["string", "number", "boolean"].includes(typeof value);
  return field && Array.isArray(values) && values.every(isScalar) ? [[field, values]] : [];
}

/** The `f` of `c.f` or `c["f"]`. */
function getTopLevelField(node) {
  if (node?.type !== "scalar_member_expression" || node.object.type !== "identifier") return null;
  return node.computed ? node.property.value : node.property.name;
}
