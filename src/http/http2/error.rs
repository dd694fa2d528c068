//! How a stream or a connection fails (section 5.4).

use std::fmt;

/// Section 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorCode(pub u32);

impl ErrorCode {
    pub const NO_ERROR: Self = Self(0);
    pub const PROTOCOL_ERROR: Self = Self(1);
    pub const INTERNAL_ERROR: Self = Self(2);
    pub const FLOW_CONTROL_ERROR: Self = Self(3);
    pub const STREAM_CLOSED: Self = Self(5);
    pub const FRAME_SIZE_ERROR: Self = Self(6);
    pub const REFUSED_STREAM: Self = Self(7);
    pub const CANCEL: Self = Self(8);
    pub const COMPRESSION_ERROR: Self = Self(9);
    pub const ENHANCE_YOUR_CALM: Self = Self(11);

    pub(super) fn because(self, cause: &'static str) -> ConnectionError {
        ConnectionError { code: self, cause }
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 14] = [
            "NO_ERROR",
            "PROTOCOL_ERROR",
            "INTERNAL_ERROR",
            "FLOW_CONTROL_ERROR",
            "SETTINGS_TIMEOUT",
            "STREAM_CLOSED",
            "FRAME_SIZE_ERROR",
            "REFUSED_STREAM",
            "CANCEL",
            "COMPRESSION_ERROR",
            "CONNECT_ERROR",
            "ENHANCE_YOUR_CALM",
            "INADEQUATE_SECURITY",
            "HTTP_1_1_REQUIRED",
        ];
        match NAMES.get(self.0 as usize) {
            Some(name) => f.write_str(name),
            None => write!(f, "error {}", self.0),
        }
    }
}

/// What the peer has done that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionError {
    pub code: ErrorCode,
    pub cause: &'static str,
}

pub(super) fn protocol_error(cause: &'static str) -> ConnectionError {
    ErrorCode::PROTOCOL_ERROR.because(cause)
}

pub(super) fn wrong_size() -> ConnectionError {
    ErrorCode::FRAME_SIZE_ERROR.because("it sent an HTTP/2 frame of the wrong size")
}

/// Why a stream has been reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    ByPeer(ErrorCode),
    /// The peer has broken a rule in this way.
    Provoked(&'static str),
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ByPeer(code) => write!(f, "it reset the stream with {code}"),
            Self::Provoked(cause) => f.write_str(cause),
        }
    }
}
