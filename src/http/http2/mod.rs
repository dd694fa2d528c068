//! HTTP/2 without I/O (RFC 9113), for both roles: bytes and time in, events and frames out.
//!
//! [`Core`] is all of one connection's state, and can be serialised. Its user does three things:
//!
//! - It calls [`Core::set_time`] and then [`Core::receive`] with any split of the peer's bytes, and acts on each [`Event`].
//! - It sends [`Core::output`]. While that backs up it must stop receiving, since a peer can make it grow.
//! - It calls [`Core::close`] for each stream once the stream's work has ended. Until then the stream counts against
//!   the limits, even if it has been reset.
//!
//! The core holds no payload. Content is lent from the input, and counts against the peer's windows until
//! [`Core::consume`]. Content to send goes straight into the output, as far as [`Core::send_window`] allows.
//!
//! A fault of one stream resets it, and is an event. A fault of the connection is a [`ConnectionError`], after which only
//! the output, which then ends with GOAWAY, is of use. Sections without a number of an RFC are those of RFC 9113.

mod control;
mod error;
mod event;
mod flood;
mod frame;
mod headers;
pub mod hpack;
mod inbox;
mod inflow;
mod parts;
mod receive;
mod send;
mod state;
#[cfg(test)]
mod tests;
mod windows;

pub use error::{ConnectionError, ErrorCode, Reset};
pub use event::Event;
pub use frame::{FULL_DATA, HEADER_LENGTH, StreamId};
pub use inbox::ReceiveBuffer;
pub use inflow::Growth;
pub use state::{Core, Intake, MAX_STREAMS};
