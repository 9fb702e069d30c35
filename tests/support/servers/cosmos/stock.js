// The parts of @vercel/cosmosdb-server that we reach into, and helpers that every handler uses.

const internal = (path) => require(`@vercel/cosmosdb-server/lib/${path}`);

const PARTITION_HEADER = "x-ms-documentdb-partitionkey";

/** Replace a stock handler. `handler` gets one object, in which `stock()` runs the original. */
function override(name, handler) {
  const module = internal(`handler/${name}`);
  const original = module.default;
  module.default = (account, req, res, params) =>
    handler({
      req,
      res,
      params,
      container: account.database(params.dbId).collection(params.collId),
      stock: () => original(account, req, res, params),
    });
}

function fail(res, status, message) {
  res.statusCode = status;
  return { message };
}

/** The request's partition key, or undefined if it names none. */
const getPartition = (req) => JSON.parse(req.headers[PARTITION_HEADER] ?? "[]")[0];

module.exports = {
  PARTITION_HEADER,
  fail,
  internal,
  override,
  getPartition,
  readJson: internal("json").default,
};
