//! Header compression (RFC 7541). We decode all of it, and encode with the static table alone, which needs no state.

mod decode;
mod encode;
mod huffman;
mod table;

pub use decode::{decode, read_integer, read_string};
pub use encode::{NO_TABLE, encode, write_integer};
pub use table::{TABLE_SIZE, Table};
