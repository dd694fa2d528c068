// The script of the test page. It uses what a web application uses, and reports to the application what it saw.
'use strict';

const next = (target, event) => new Promise((resolve, reject) => {
  target.addEventListener(event, resolve, { once: true });
  target.addEventListener('error', () => reject(new Error(`${target} failed`)));
});

async function observe() {
  const socket = new WebSocket(`wss://${location.host}/chat`);
  await next(socket, 'open');
  const messages = [];
  for (const text of ['one', 'two']) {
    socket.send(text);
    messages.push((await next(socket, 'message')).data);
  }
  const upload = 'x'.repeat(1_000_000);
  const assets = performance.getEntriesByType('resource').filter((entry) => entry.name.includes('/static/'));
  return {
    protocols: [...performance.getEntriesByType('navigation'), ...assets].map((entry) => entry.nextHopProtocol),
    color: getComputedStyle(document.body).color,
    width: document.images[0].naturalWidth,
    messages,
    event: (await next(new EventSource('/events'), 'message')).data,
    echoed: upload === await (await fetch('/echo', { method: 'POST', body: upload })).text(),
  };
}

addEventListener('load', async () => {
  fetch('/report', { method: 'POST', body: JSON.stringify(await observe().catch(String)) });
});
