//! What the peer's frames mean to the core's user.

use super::error::{ErrorCode, Reset};
use super::frame::StreamId;
use crate::http::decoded_head::BadHead;
use crate::http::fields::Fields;
use crate::http::request::Request;
use crate::http::response::Response;

/// With `is_last`, the peer's message ends here, and has the length that it declared.
#[derive(Debug)]
pub enum Event<'a> {
    /// This opens a stream, which must be closed later even if its head is bad.
    Request {
        stream: StreamId,
        request: Result<Request, BadHead>,
        is_last: bool,
    },
    /// A request has been refused for lack of room, and has no stream.
    Refused,
    Response {
        stream: StreamId,
        response: Response,
        is_last: bool,
    },
    Data {
        stream: StreamId,
        content: &'a [u8],
        is_last: bool,
    },
    /// These end the peer's message.
    Trailers {
        stream: StreamId,
        fields: Fields,
    },
    /// Nothing more is received or sent on the stream.
    Reset {
        stream: StreamId,
        reset: Reset,
    },
    /// The stream's own window has opened.
    Window {
        stream: StreamId,
    },
    /// The windows of all streams, and the limit on streams, may have changed.
    Settings,
    /// The peer has read all that came before our PING.
    PingAck,
    /// The peer takes no new stream, and has not acted on those of ours after `last`.
    GoAway {
        last: StreamId,
        code: ErrorCode,
    },
}
