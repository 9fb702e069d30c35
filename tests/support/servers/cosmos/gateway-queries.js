// Queries through the gateway of gateway.js. It serves only the shapes that `SimpleQuery` parses.

const { failWithSubstatus } = require("./gateway");

const FILTER_PLACEHOLDER = "({documentdb-formattableorderbyquery-filter})";
const REWRITTEN_COUNT = 'VALUE [{"item": COUNT(1)}]';
const REWRITTEN_ORDER = /c\._rid, \[\{"item": c\._ts\}\] AS orderByItems, \{(.*)\} AS payload/;

/** The plan with which a client runs `shape` on each range and merges the results. */
function buildQueryPlan(shape, text) {
  const queryInfo = { distinctType: "None", top: shape.top, orderBy: [], aggregates: [] };
  if (shape.isCount) {
    queryInfo.aggregates = ["Count"];
    queryInfo.hasSelectValue = true;
    queryInfo.rewrittenQuery = text.replace("VALUE COUNT(1)", REWRITTEN_COUNT);
  } else if (shape.top) {
    queryInfo.orderBy = ["Descending"];
    queryInfo.orderByExpressions = ["c._ts"];
    queryInfo.rewrittenQuery = text
      .replace(shape.select, `c._rid, [{"item": c._ts}] AS orderByItems, {${shape.select}} AS payload`)
      .replace(" ORDER BY", ` ${shape.field ? "AND" : "WHERE"} ${FILTER_PLACEHOLDER} ORDER BY`);
  }
  const queryRanges = [{ min: "", max: "FF", isMinInclusive: true, isMaxInclusive: false }];
  return { partitionedQueryExecutionInfoVersion: 2, queryInfo, queryRanges };
}

/** The text from which `buildQueryPlan` made a rewritten query. */
function restoreQueryText(text) {
  return text
    .replace(REWRITTEN_COUNT, "VALUE COUNT(1)")
    .replace(REWRITTEN_ORDER, "$1")
    .replace(/ (AND|WHERE) \(true\)/, "");
}

/** Return an error body, or `{ result, continuation }` for one page of one range. */
function runGatewayQuery({ gateway, state, query, req, res, pageSize, token }) {
  const { options, counters } = gateway;
  const { shape } = query;
  const rangeId = req.headers["x-ms-documentdb-partitionkeyrangeid"];
  if (rangeId === undefined && (shape.isCount || shape.top || options.requirePlanForScans)) {
    counters.queryPlans += 1;
    const additionalErrorInfo = JSON.stringify(buildQueryPlan(shape, query.text));
    return { ...failWithSubstatus(res, 400, 1004, "requires a query plan"), additionalErrorInfo };
  }
  if (options.sessionFailures > 0) {
    options.sessionFailures -= 1;
    return failWithSubstatus(res, 404, 1002, "read session not available");
  }
  // Without a range id, the gateway serves the ranges in order, and a page never spans two.
  const range = state.ranges.find((candidate) =>
    rangeId === undefined ? candidate.maxExclusive > (token?.min ?? "") : candidate.id === rangeId,
  );
  const isSplitDue = rangeId !== undefined && range && options.splitAfterQueries !== null;
  if (isSplitDue && options.splitAfterQueries-- === 0) {
    options.splitAfterQueries = null;
    state.splitRange(range);
  }
  if (!state.ranges.includes(range)) return failWithSubstatus(res, 410, 1002, "range is gone");

  const replica = state.openReplica(query.documents, range, req.headers["x-ms-session-token"]);
  query.getRow = replica.getRow;
  let { result, continuation } = query.getPage(pageSize, token);
  if (shape.isCount) result = [[{ item: result[0] }]];
  if (shape.top) {
    result = result.map((row) => ({ _rid: row._rid, orderByItems: [{ item: row._ts }], payload: row }));
  }
  if (continuation) {
    const limitKilobytes = req.headers["x-ms-documentdb-responsecontinuationtokenlimitinkb"] ?? 16;
    const padding = shape.field ? Math.min(options.tokenPaddingBytes, limitKilobytes * 1024 - 900) : 0;
    continuation = { ...continuation, min: range.minInclusive, padding: "A".repeat(padding) };
  } else if (rangeId === undefined && range.maxExclusive !== "FF") {
    continuation = { min: range.maxExclusive };
  }
  res.setHeader("x-ms-session-token", replica.sessionToken);
  gateway.addCharge(res, 2.8 + 0.07 * result.length);
  return { result, continuation };
}

module.exports = { buildQueryPlan, restoreQueryText, runGatewayQuery };
