//! The protocols towards backends. Each implements [`Backend`] in a file of its own.

mod http1;
mod http2;
mod protocol;

pub use self::http1::{Http1Backend, Reuse};
pub use self::http2::Http2Backend;
pub use self::protocol::{Backend, SendError, bad_reply, broken};
