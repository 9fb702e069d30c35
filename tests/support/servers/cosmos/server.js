// @vercel/cosmosdb-server, brought closer to the service. It checks no key and never throttles.
//
//     node server.js [LATENCY_MS]
//
// Prints its URL, and runs until its standard input closes. GET /_stats returns its counters.

const { internal } = require("./stock");
const { nameAbsentPartition } = require("./partitions");
const { interceptRequest } = require("./gateway");
const stats = require("./stats");
// These replace stock handlers, so they load before the stock routes do.
require("./items");
require("./queries");

const latency = Number(process.argv[2] ?? 0);
const server = internal("index").createHttpServer({ keepAlive: true, maxHeaderSize: 65536 });
const [handleRequest] = server.listeners("request");

server.removeAllListeners("request").on("request", (req, res) => {
  if (req.url === "/_stats") return res.end(JSON.stringify(stats.totals));
  if (interceptRequest(req, res)) return;
  stats.addRequest(req, res);
  nameAbsentPartition(req);
  if (latency) setTimeout(handleRequest, latency, req, res);
  else handleRequest(req, res);
});
server.keepAliveTimeout = 0; // closing an idle connection can race with the client's next write
server.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
process.stdin.on("end", () => process.exit()).resume();
