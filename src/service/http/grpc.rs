//! Gives a gRPC client our own errors as gRPC statuses, since it takes any other reply for a broken server.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::http::{BodyLength, Fields, Response, StatusCode};

const IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// The trailers that end a call which has failed with `status`.
pub fn trailers(status: StatusCode) -> Fields {
    const DEADLINE_EXCEEDED: u8 = 4;
    const PERMISSION_DENIED: u8 = 7;
    const RESOURCE_EXHAUSTED: u8 = 8;
    const UNIMPLEMENTED: u8 = 12;
    const INTERNAL: u8 = 13;
    const UNAVAILABLE: u8 = 14;
    const UNAUTHENTICATED: u8 = 16;
    let code = match status.as_u16() {
        408 | 504 => DEADLINE_EXCEEDED,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        411 | 413 | 429 | 431 => RESOURCE_EXHAUSTED,
        404 | 405 | 501 => UNIMPLEMENTED,
        421 | 502 | 503 => UNAVAILABLE,
        _ => INTERNAL,
    };
    let mut fields = Fields::default();
    fields.push_display("grpc-status", code);
    fields.push_display("grpc-message", utf8_percent_encode(&status.to_string(), IN_MESSAGE));
    fields
}

/// A whole reply, for a call that has failed before its own began.
pub fn refusal(status: StatusCode) -> Response {
    let mut response = Response::new(StatusCode::OK, BodyLength::None);
    response.fields.push("content-type", "application/grpc");
    response.fields.extend(&trailers(status));
    response
}
