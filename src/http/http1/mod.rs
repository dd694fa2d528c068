//! HTTP/1.x on the wire (RFC 9112).

pub mod body;
