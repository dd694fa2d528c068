//! Exchanges random messages with the `h2` crate in both roles, with any split of the bytes. The core is saved and
//! loaded at random moments, as in a move.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use ::http::{HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::*;
use crate::http::{BodyLength, Fields, Method, Request, Response};

#[derive(Clone, Debug, Default, PartialEq)]
struct Message {
    fields: BTreeMap<String, Vec<u8>>,
    body: Vec<u8>,
    trailers: BTreeMap<String, Vec<u8>>,
}

impl Message {
    fn random(random: &mut Rng) -> Self {
        let mut body = vec![0; random.choice([0, 1, 300, 16_384, 70_000, 200_000]).unwrap()];
        random.fill(&mut body);
        let mut fields = |most| {
            let mut field = || {
                let length = random.choice([0, 1, 1, 20, 20, 126, 127, 128, 4500]).unwrap();
                let mut byte = || if random.bool() { random.u8(b'!'..=b'~') } else { random.u8(0x80..) };
                let value = std::iter::repeat_with(&mut byte).take(length).collect();
                (random.choice(["accept", "etag", "x-a", "x-b", "x-c", "x-d"]).unwrap().to_owned(), value)
            };
            std::iter::repeat_with(&mut field).take(most).collect()
        };
        Self { fields: fields(8), trailers: fields(body.len() % 3), body }
    }
}

fn from_fields(fields: &Fields) -> BTreeMap<String, Vec<u8>> {
    fields.iter().map(|field| (String::from_utf8(field.name.to_vec()).unwrap(), field.value.to_vec())).collect()
}

fn from_map(map: &HeaderMap) -> BTreeMap<String, Vec<u8>> {
    map.iter().map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect()
}

fn to_map(fields: &BTreeMap<String, Vec<u8>>) -> HeaderMap {
    let pair = |(name, value): (&String, &Vec<u8>)| {
        (name.parse::<HeaderName>().unwrap(), HeaderValue::from_bytes(value).unwrap())
    };
    fields.iter().map(pair).collect()
}

/// The bytes to the crate, and those from it.
#[derive(Clone, Default)]
struct Pipe(Rc<RefCell<(VecDeque<u8>, VecDeque<u8>)>>);

impl AsyncRead for Pipe {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let incoming = &mut self.0.borrow_mut().0;
        let count = incoming.as_slices().0.len().min(out.remaining());
        out.put_slice(&incoming.as_slices().0[..count]);
        incoming.drain(..count);
        if count == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.borrow_mut().1.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn send_body(sink: &mut h2::SendStream<Bytes>, message: &Message) {
    sink.send_data(message.body.clone().into(), message.trailers.is_empty()).unwrap();
    if !message.trailers.is_empty() {
        sink.send_trailers(to_map(&message.trailers)).unwrap();
    }
}

async fn read_message(fields: &HeaderMap, mut body: h2::RecvStream) -> Message {
    let mut message = Message { fields: from_map(fields), ..Message::default() };
    while let Some(data) = body.data().await {
        let data = data.unwrap();
        body.flow_control().release_capacity(data.len()).unwrap();
        message.body.extend(data);
    }
    message.trailers = body.trailers().await.unwrap().as_ref().map(from_map).unwrap_or_default();
    message
}

/// Runs our side, which sends `ours[n]` on the nth stream, until both sides have all. Returns what each has received.
fn run(
    mut core: Core,
    ours: &[Message],
    pipe: &Pipe,
    random: &mut Rng,
    peer: impl Future<Output = Vec<Message>>,
) -> [Vec<Message>; 2] {
    let mut peer = pin!(peer);
    let (mut received, mut ended, mut theirs) = (vec![Message::default(); ours.len()], 0, None);
    let mut unsent: Vec<(StreamId, &[u8])> = Vec::new();
    for message in ours.iter().filter(|_| !core.is_server).collect::<Vec<_>>() {
        let (target, authority, fields) = ("/".into(), "a".into(), message.fields.iter().collect());
        let request = Request {
            method: Method::POST,
            target,
            authority,
            fields,
            length: BodyLength::Unknown,
            ..Request::default()
        };
        unsent.push((core.send_request(&request, true), &message.body));
    }
    for _ in 0..100_000 {
        if theirs.is_none()
            && let Poll::Ready(messages) = peer.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            theirs = Some(messages);
        }
        let most = random.choice([1, 12, 500, 40_000]).unwrap();
        let count = random.usize(1..=most).min(pipe.0.borrow().1.len());
        let bytes: Vec<u8> = pipe.0.borrow_mut().1.drain(..count).collect();
        for event in feed(&mut core, &bytes).unwrap() {
            let at = |stream: StreamId| stream as usize / 2;
            ended += usize::from(match event {
                Event::Request { stream, request, is_last } => {
                    received[at(stream)].fields = from_fields(&request.unwrap().fields);
                    let fields = ours[at(stream)].fields.iter().collect();
                    core.send_response(stream, &Response { fields, ..Response::default() }, false);
                    unsent.push((stream, &ours[at(stream)].body));
                    is_last
                }
                Event::Response { stream, response, is_last } => {
                    received[at(stream)].fields = from_fields(&response.fields);
                    is_last
                }
                Event::Data { stream, content, is_last } => {
                    received[at(stream)].body.extend(content);
                    core.consume(stream, content.len(), |_, _| random.bool());
                    is_last
                }
                Event::Trailers { stream, fields } => {
                    received[at(stream)].trailers = from_fields(&fields);
                    true
                }
                Event::Settings | Event::Window { .. } => false,
                event => panic!("{event:?}"),
            });
        }
        unsent.retain_mut(|(id, rest)| {
            let window = core.send_window(*id).unwrap().min(core.connection_window());
            core.send_data(
                *id,
                rest.split_off(..window.min(rest.len()).min(random.usize(1000..50_000))).unwrap(),
                false,
            );
            if rest.is_empty() {
                core.send_end(*id, &ours[*id as usize / 2].trailers.iter().collect());
            }
            !rest.is_empty()
        });
        pipe.0.borrow_mut().0.extend(core.output.drain(..));
        if random.u8(..20) == 0 {
            core = serde_json::from_str(&serde_json::to_string(&core).unwrap()).unwrap();
        }
        if let Some(theirs) = theirs.take_if(|_| ended == ours.len()) {
            return [received, theirs];
        }
    }
    panic!("the exchange has stalled");
}

fn cases() -> impl Iterator<Item = (Rng, [Vec<Message>; 2], u32)> {
    (0..25).map(|seed| {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(1..6);
        let messages = [(); 2].map(|()| (0..count).map(|_| Message::random(&mut random)).collect());
        let window = random.choice([2000, 65_535, 1 << 20]).unwrap();
        (random, messages, window)
    })
}

/// Polls both, and ends with `work`.
async fn beside<T>(connection: impl Future, work: impl Future<Output = T>) -> T {
    let (mut connection, mut work) = (pin!(connection), pin!(work));
    std::future::poll_fn(|context| {
        let result = work.as_mut().poll(context);
        assert!(connection.as_mut().poll(context).is_pending());
        result
    })
    .await
}

/// Keeps the crate's connection going after its messages have been read, since it may still have some to send.
async fn until_sent<T>(pipe: &Pipe, result: T) -> T {
    let mut quiet = 0;
    std::future::poll_fn(|_| {
        quiet = if pipe.0.borrow().1.is_empty() { quiet + 1 } else { 0 };
        if quiet > 3 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    result
}

#[test]
fn our_server_and_the_crates_client_agree() {
    for (mut random, [requests, replies], window) in cases() {
        let (pipe, table_size) = (Pipe::default(), random.choice([0, 100, 4096]).unwrap());
        let client = async {
            let handshake = h2::client::Builder::new()
                .initial_window_size(window)
                .header_table_size(table_size)
                .handshake(pipe.clone());
            let (mut sender, connection) = handshake.await.unwrap();
            beside(connection, async {
                let mut calls = Vec::new();
                for message in &requests {
                    let mut request = ::http::Request::post("https://a/").body(()).unwrap();
                    *request.headers_mut() = to_map(&message.fields);
                    std::future::poll_fn(|context| sender.poll_ready(context)).await.unwrap();
                    let (reply, mut sink) = sender.send_request(request, false).unwrap();
                    send_body(&mut sink, message);
                    calls.push(async {
                        let (head, body) = reply.await.unwrap().into_parts();
                        read_message(&head.headers, body).await
                    });
                }
                until_sent(&pipe, join_all(calls).await).await
            })
            .await
        };
        let core = Core::server(Default::default(), Vec::new());
        assert!(run(core, &replies, &pipe, &mut random, client) == [requests.clone(), replies.clone()]);
    }
}

#[test]
fn our_client_and_the_crates_server_agree() {
    for (mut random, [requests, replies], window) in cases() {
        let pipe = Pipe::default();
        let server = async {
            let handshake = h2::server::Builder::new().initial_window_size(window.max(65_535)).handshake(pipe.clone());
            let mut connection = handshake.await.unwrap();
            let mut calls = Vec::new();
            for message in &replies {
                let (request, mut responder) = connection.accept().await.unwrap().unwrap();
                let mut reply = ::http::Response::new(());
                *reply.headers_mut() = to_map(&message.fields);
                let mut sink = responder.send_response(reply, false).unwrap();
                send_body(&mut sink, message);
                let (head, body) = request.into_parts();
                calls.push(async move { join(read_message(&head.headers, body), async { sink }).await });
            }
            let read = async { until_sent(&pipe, join_all(calls).await).await };
            beside(connection.accept(), read).await.into_iter().map(|(message, _)| message).collect()
        };
        assert!(
            run(Core::client(window), &requests, &pipe, &mut random, server) == [replies.clone(), requests.clone()]
        );
    }
}

proptest::proptest! {
    #![proptest_config(crate::sys::testing::seeded(500))]

    #[test]
    fn damaged_frames_mean_the_same_however_they_are_split(damage: [(proptest::sample::Index, u8); 2]) {
        let frames = [setting(4, 9), post(1, &[("content-length", "3")]), frame(kind::DATA, flag::PADDED, 1, b"\x01abc\0")];
        let mut bytes = [&frames[..], &[frame(kind::HEADERS, END, 1, b"\x40\x01a\x81\x1f"), get(3), cancel(3)]].concat().concat();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        crate::internals::fuzz::http2_frames(&bytes);
    }
}
