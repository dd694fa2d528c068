//! HTTP/1.x for static files, without sockets: a request and a file in, a reply's head out.

pub mod path;
pub mod request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub code: u16,
    /// The code and its phrase.
    pub text: &'static str,
}

macro_rules! statuses {
    ($($name:ident $code:literal $phrase:literal,)*) => {
        impl Status {
            $(pub const $name: Self = Self { code: $code, text: concat!($code, " ", $phrase) };)*
        }
    };
}

statuses! {
    OK 200 "OK",
    PARTIAL_CONTENT 206 "Partial Content",
    MOVED_PERMANENTLY 301 "Moved Permanently",
    NOT_MODIFIED 304 "Not Modified",
    BAD_REQUEST 400 "Bad Request",
    FORBIDDEN 403 "Forbidden",
    NOT_FOUND 404 "Not Found",
    METHOD_NOT_ALLOWED 405 "Method Not Allowed",
    REQUEST_TIMEOUT 408 "Request Timeout",
    PRECONDITION_FAILED 412 "Precondition Failed",
    URI_TOO_LONG 414 "URI Too Long",
    RANGE_NOT_SATISFIABLE 416 "Range Not Satisfiable",
    HEAD_TOO_LARGE 431 "Request Header Fields Too Large",
    SERVER_ERROR 500 "Internal Server Error",
    UNAVAILABLE 503 "Service Unavailable",
}
