//! HTTP/1.x on the wire (RFC 9112): heads, and the framing of bodies.
//!
//! A request is refused if two readers could take it differently. A response is taken if it has one sensible reading,
//! but an untidy one is the last on its connection.

mod body;
mod head;
mod request;
mod response;

pub use body::{BodyDecoder, BodyEncoder, Framing};
pub use head::{Head, HeadReader};
pub use request::{RequestHead, write_request};
pub use response::{ResponseHead, last_response, write_response};
