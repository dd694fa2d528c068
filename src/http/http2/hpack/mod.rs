//! Header compression (RFC 7541). We decode all of it, and encode with the static table alone, which needs no state.

mod decode;
mod encode;
mod huffman;
mod table;

pub use decode::decode;
pub use encode::{NO_TABLE, encode};
pub use table::{TABLE_SIZE, Table};
