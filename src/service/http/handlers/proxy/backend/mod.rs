//! The protocols towards backends. Each implements [`Backend`] in a file of its own.

mod http1;
mod protocol;

pub use self::http1::{Http1Backend, Reuse};
pub use self::protocol::{Backend, SendError, bad_reply, broken};
