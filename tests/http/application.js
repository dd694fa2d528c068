// An ordinary HTTP/1.1 application. It prints its port, and then a line for each event that a test waits for.
'use strict';
const crypto = require('node:crypto');
const http = require('node:http');

const PAGE = `<!doctype html><title>Test</title><link rel="icon" href="data:,">
<link rel="stylesheet" href="/static/site.css"><img src="/static/logo.svg"><script src="/static/page.js"></script>`;
let listeners = [];

function cutOff(response, headers) {
  response.writeHead(200, headers);
  response.write('half', () => response.socket.end());
}

const routes = {
  '/': (request, response) => response.setHeader('Content-Type', 'text/html').end(PAGE),
  '/request': (request, response) => {
    response.setHeader('Set-Cookie', ['a=1', 'b=2']);
    response.end(JSON.stringify({ url: request.url, headers: request.headers }));
  },
  '/echo': (request, response) => request.pipe(response),
  '/trailers': (request, response) => {
    request.resume().on('end', () => {
      response.setHeader('Trailer', 'X-Sum').write('body');
      response.addTrailers({ 'X-Sum': `got ${request.trailers['x-sum']}` });
      response.end();
    });
  },
  '/hints': (request, response) => {
    response.writeEarlyHints({ link: '</static/site.css>; rel=preload' });
    response.end('final');
  },
  '/events': (request, response) => {
    response.writeHead(200, { 'Content-Type': 'text/event-stream' }).write('data: first\n\n');
    listeners.push(response);
    response.on('close', () => {
      listeners = listeners.filter((other) => other !== response);
      console.log(`left ${request.url}`);
    });
  },
  '/publish': (request, response) => {
    for (const listener of listeners) listener.write('data: second\n\n');
    response.end();
  },
  '/cut/length': (request, response) => cutOff(response, { 'Content-Length': 100 }),
  '/cut/chunked': (request, response) => cutOff(response, {}),
  '/report': async (request, response) => {
    console.log(`report ${Buffer.concat(await request.toArray())}`);
    response.end();
  },
};

function answer(request, response) {
  const route = routes[request.url.split('?')[0]];
  if (route) route(request, response);
  else response.writeHead(404).end();
}

const server = http.createServer(answer);
server.on('checkContinue', (request, response) => {
  if (request.url === '/full') return response.writeHead(413).end();
  response.writeContinue();
  answer(request, response);
});

// The WebSocket echoes text messages of up to 125 bytes.
server.on('upgrade', (request, socket) => {
  const key = `${request.headers['sec-websocket-key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = crypto.createHash('sha1').update(key).digest('base64');
  socket.write('HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n');
  socket.write(`Sec-WebSocket-Accept: ${accept}\r\n\r\n`);
  let held = Buffer.alloc(0);
  socket.on('error', () => socket.destroy());
  socket.on('data', (bytes) => {
    held = Buffer.concat([held, bytes]);
    while (held.length >= 6 + (held[1] & 127)) {
      const end = 6 + (held[1] & 127);
      const text = held.subarray(6, end).map((byte, index) => byte ^ held[2 + (index % 4)]);
      socket.write(Buffer.concat([Buffer.from([held[0], text.length]), text]));
      held = held.subarray(end);
    }
  });
});

server.listen(0, '127.0.0.1', () => console.log(String(server.address().port)));
