//! Tests the core with frames that are written by hand, and against the `h2` crate.

mod floods;
mod hpack;
mod peer;
mod rules;
mod windows;

use super::frame::{self, Header, PREFACE, flag, kind};
use super::*;

const END: u8 = flag::END_HEADERS | flag::END_STREAM;
const GET: [(&str, &str); 4] = [(":method", "GET"), (":scheme", "https"), (":authority", "a.test"), (":path", "/")];

fn frame(kind: u8, flags: u8, stream: StreamId, payload: &[u8]) -> Vec<u8> {
    [&frame::header(kind, flags, stream, payload.len()), payload].concat()
}

/// Encodes the fields as they are, even in upper case.
fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut out = Vec::new();
    for (name, value) in fields {
        out.extend([&[0, name.len() as u8], name.as_bytes()].concat());
        let mut with_value = Vec::new();
        super::hpack::encode(b":path", value.as_bytes(), &mut with_value);
        out.extend(if with_value.len() == 1 {
            [&[value.len() as u8], value.as_bytes()].concat()
        } else {
            with_value.split_off(1)
        });
    }
    out
}

fn get(stream: StreamId) -> Vec<u8> {
    frame(kind::HEADERS, END, stream, &block(&GET))
}

fn post(stream: StreamId, more: &[(&str, &str)]) -> Vec<u8> {
    frame(kind::HEADERS, flag::END_HEADERS, stream, &block(&[&[(":method", "POST")], &GET[1..], more].concat()))
}

fn setting(id: u16, value: u32) -> Vec<u8> {
    frame(kind::SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
}

fn window_update(stream: StreamId, increment: u32) -> Vec<u8> {
    frame(kind::WINDOW_UPDATE, 0, stream, &increment.to_be_bytes())
}

fn cancel(stream: StreamId) -> Vec<u8> {
    frame(kind::RST_STREAM, 0, stream, &ErrorCode::CANCEL.0.to_be_bytes())
}

/// A server that has been greeted.
fn server() -> Core {
    let mut core = Core::server(Default::default(), Vec::new());
    feed(&mut core, &[PREFACE, &frame(kind::SETTINGS, 0, 0, &[])].concat()).unwrap();
    core.output.clear();
    core
}

fn feed<'a>(core: &mut Core, mut bytes: &'a [u8]) -> Result<Vec<Event<'a>>, ConnectionError> {
    std::iter::from_fn(|| core.receive(&mut bytes).transpose()).collect()
}

/// Takes the frames out of the output.
fn sent(core: &mut Core) -> Vec<(Header, Vec<u8>)> {
    let output = std::mem::take(&mut core.output);
    let mut rest = output.strip_prefix(PREFACE).unwrap_or(&output);
    std::iter::from_fn(|| {
        let header = Header::parse(rest.split_off(..frame::HEADER_LENGTH)?);
        Some((header, rest.split_off(..header.length as usize).unwrap().to_vec()))
    })
    .collect()
}
