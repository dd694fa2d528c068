const { PORT, VERSION, REQUEST } = process.env;
const ca = require("fs").readFileSync("site.pem");
const options = { host: "127.0.0.1", port: PORT, servername: "localhost", ca, maxVersion: `TLSv${VERSION}` };
const socket = require("tls").connect(options, () => socket.write(REQUEST));
socket.pipe(process.stdout);
