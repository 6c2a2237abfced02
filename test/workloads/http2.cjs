// Port 8000 speaks HTTP/2 alone, as a gRPC server does, and 8001 speaks HTTP/1.1 alone.
const { writeFileSync } = require("node:fs");

const newer = require("node:http2").createServer((request, response) => {
  // A call's messages come back as they arrive, and its status follows in trailers.
  response.writeHead(200, { "content-type": request.headers["content-type"] ?? "text/plain" });
  const fails = request.url.endsWith("/Fail");
  response.addTrailers({ "grpc-status": fails ? "5" : "0", "grpc-message": request.httpVersion });
  request.pipe(response);
});
const older = require("node:http").createServer((request, response) => {
  response.write(`${request.httpVersion} ${request.headers.host} `);
  request.pipe(response);
});
newer.listen(8000, () => older.listen(8001, () => writeFileSync("/tmp/ready", "")));
