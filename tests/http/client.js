// Checks the application through Ringbolt with one of Node's clients. Usage: client.js https|http2 PORT
'use strict';
const assert = require('node:assert/strict');
const crypto = require('node:crypto');
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const https = require('node:https');

const [client, port] = process.argv.slice(2);
const tls = { host: '127.0.0.1', port, servername: 'localhost', ca: fs.readFileSync('site.pem') };
const session = client === 'http2' && http2.connect(`https://localhost:${port}`, tls);

// Both functions return the request to write to, and a promise of the reply with its body as a stream.
function overHttp1(method, path, headers, trailers) {
  const request = https.request({ ...tls, method, path, headers });
  if (trailers) request.addTrailers(trailers);
  // An error also reaches the reply's promise or its body, where the checks see it.
  request.on('error', () => {}).flushHeaders();
  const reply = once(request, 'response').then(([body]) => (
    { status: body.statusCode, headers: body.headers, body, trailers: () => body.trailers }));
  return { request, reply };
}

function overHttp2(method, path, headers, trailers) {
  const request = session.request({ ':method': method, ':path': path, ...headers }, { waitForTrailers: !!trailers });
  let received;
  request.on('wantTrailers', () => request.sendTrailers(trailers)).on('trailers', (fields) => (received = fields));
  const reply = once(request, 'response').then(([head]) => (
    { status: head[':status'], headers: head, body: request, trailers: () => received }));
  return { request, reply };
}

const open = session ? overHttp2 : overHttp1;
const read = async (reply) => Buffer.concat(await reply.body.toArray());

function get(path, headers) {
  const { request, reply } = open('GET', path, headers);
  request.end();
  return reply;
}

const checks = {
  async forwardedHeaders() {
    const reply = await get('/request', { 'x-forwarded-for': '192.0.2.1', cookie: ['a=1', 'b=2'] });
    const { headers } = JSON.parse(await read(reply));
    assert.deepEqual([headers['x-forwarded-for'], headers.cookie], ['127.0.0.1', 'a=1; b=2']);
    assert.deepEqual(reply.headers['set-cookie'], ['a=1', 'b=2']);
  },

  async parallelUploads() {
    await Promise.all(Array.from({ length: 8 }, async () => {
      const bytes = crypto.randomBytes(700_001);
      const { request, reply } = open('POST', '/echo');
      request.end(bytes);
      assert.ok(bytes.equals(await read(await reply)));
    }));
  },

  async uploadInSmallWrites() {
    const { request, reply } = open('POST', '/echo');
    const echoed = reply.then(read);
    for (let count = 0; count < 5000; count++) await new Promise((done) => request.write('12345', done));
    request.end();
    assert.equal(String(await echoed), '12345'.repeat(5000));
  },

  async replyBeforeTheUploadEnds() {
    const { request, reply } = open('POST', '/echo');
    request.write('one');
    const { body } = await reply;
    assert.equal(String(await once(body, 'data')), 'one');
    request.end('two');
    assert.equal(String(await once(body, 'data')), 'two');
  },

  async trailers() {
    const { request, reply } = open('POST', '/trailers', { te: 'trailers' }, { 'x-sum': '7' });
    request.end('upload');
    assert.equal(String(await read(await reply)), 'body');
    assert.equal((await reply).trailers()['x-sum'], 'got 7');
  },

  async expectContinue() {
    const { request, reply } = open('POST', '/echo', { expect: '100-continue' });
    await once(request, 'continue');
    request.end('invited');
    assert.equal(String(await read(await reply)), 'invited');
  },

  async events() {
    const { body } = await get('/events');
    assert.equal(String(await once(body, 'data')), 'data: first\n\n');
    const [second] = await Promise.all([once(body, 'data'), get('/publish').then(read)]);
    assert.equal(String(second), 'data: second\n\n');
    body.destroy();
  },

  async cutOffReplies() {
    for (const path of ['/cut/length', '/cut/chunked']) await assert.rejects(get(path).then(read), path);
    assert.equal((await get('/request')).status, 200);
  },
};

(async () => {
  for (const [name, check] of Object.entries(checks)) {
    console.log(name);
    await check();
  }
  console.log('all passed');
  process.exit(0);
})();
