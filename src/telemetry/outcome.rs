//! How a connection ended: at which stage, by whose fault, and why.

use std::fmt;

#[derive(Clone, Debug)]
pub struct Outcome {
    pub reason: Reason,
    /// For the log, in plain words and with the fix where there is one.
    pub detail: Option<Box<str>>,
}

impl Outcome {
    pub fn because(reason: Reason, detail: impl fmt::Display) -> Self {
        Self { reason, detail: Some(detail.to_string().into()) }
    }
}

impl From<Reason> for Outcome {
    fn from(reason: Reason) -> Self {
        Self { reason, detail: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Accept,
    Preamble,
    Handshake,
    Connect,
    Relay,
    Files,
    Http,
}

impl Stage {
    pub fn name(self) -> &'static str {
        ["accept", "preamble", "handshake", "connect", "relay", "files", "http"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    Client,
    Backend,
    Ringbolt,
}

impl Fault {
    pub fn name(self) -> &'static str {
        ["none", "client", "backend", "ringbolt"][self as usize]
    }
}

macro_rules! reasons {
    ($($variant:ident $name:literal $fault:ident $words:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($variant,)*
        }

        impl Reason {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                [$($name,)*][self as usize]
            }

            pub fn fault(self) -> Fault {
                [$(Fault::$fault,)*][self as usize]
            }

            pub fn words(self) -> &'static str {
                [$($words,)*][self as usize]
            }
        }
    };
}

reasons! {
    Completed "completed" None "both sides finished",
    Probe "probe" None "the client left without sending a byte",
    Idle "idle_timeout" None "nothing moved for timeouts.idle",
    Shutdown "shutdown" Ringbolt "the drain deadline passed",
    Closed "closed" None "an operator has ended it with `ringbolt close`",
    MoveFailed "move_failed" Ringbolt "the new process ended just as it was given this connection",
    Panic "panic" Ringbolt "Ringbolt has a bug; please report the message above",

    ConnectionLimit "connection_limit" Ringbolt "shed: limits.connections is reached",
    ClientLimit "client_limit" Client "shed: this address has reached limits.connections_per_client",
    ClientShare "client_share" Client "shed: this address holds its share of the backend connections and open files",
    StreamLimit "stream_limit" Client "shed: its streams are too many, or hold too much memory",
    HandshakeLimit "handshake_limit" Ringbolt "shed: it was the oldest handshake when limits.handshakes was reached",
    SigningQueue "signing_queue" Ringbolt "shed: too many handshakes are waiting for this key to sign",

    Denied "denied" Client "refused: its address is in deny",
    NotAllowed "not_allowed" Client "refused: its address is not in allow",
    RateLimited "rate_limited" Client "refused: it is over its rate_limit",
    BodyTooLarge "body_too_large" Client "refused: its body is over max_body",
    NoPassword "no_password" Client "refused: it has given no password",
    WrongPassword "wrong_password" Client "refused: its user or its password is wrong",
    AuthRefused "auth_refused" Client "refused by forward_auth",
    PasswordQueue "password_queue" Ringbolt "shed: too many passwords are waiting to be checked",
    UploadSpace "upload_space" Ringbolt "an upload could not be buffered",

    ProxyHeader "proxy_header" Client "no valid PROXY header, which accept_proxy requires",
    ProxyUntrusted "proxy_untrusted" Client "this address is not in trusted_proxies",
    HandshakeTimeout "handshake_timeout" Client "the handshake did not end within timeouts.handshake",
    ClientLeft "client_left" Client "the client left during the handshake",
    NotTls "not_tls" Client "the client does not speak TLS",
    NoCommonVersion "no_common_version" Client "the client offers no TLS version that is enabled here",
    NoCommonCipher "no_common_cipher" Client "the client offers no cipher, group or signature that is enabled here",
    NoCommonProtocol "no_common_protocol" Client "the client offers no ALPN protocol that is listed in alpn",
    UnknownName "unknown_name" Client "no certificate or route has the name that the client asked for",
    CertificateRejected "certificate_rejected" Client "the client does not accept our certificate",
    ClientCertificate "client_certificate" Client "the client's certificate was refused",
    Signing "signing_failed" Ringbolt "the private key failed to sign",
    ClientAlert "client_alert" Client "the client gave up with an alert",
    ClientProtocol "client_protocol" Client "the client broke the TLS protocol",
    Flood "flood" Client "the client sent a flood of records or frames that do no work",

    BackendUnreachable "backend_unreachable" Backend "no backend took the connection",
    Descriptors "out_of_descriptors" Ringbolt "out of descriptors or local ports; see `ringbolt doctor`",
    ClientReset "client_reset" Client "the client's connection broke",
    BackendReset "backend_reset" Backend "the backend's connection broke",
    BackendProtocol "backend_protocol" Backend "TLS with the backend failed",
    BackendResponse "backend_response" Backend "the backend's HTTP reply is malformed or cut short",
    BackendTimeout "backend_timeout" Backend "the backend did not answer within timeouts.response",
    KeyExhausted "key_exhausted" Ringbolt "the traffic key reached its record limit and cannot be changed",
    KernelTls "kernel_tls" Ringbolt "kernel TLS failed",

    BadRequest "bad_request" Client "the HTTP request is malformed",
    AmbiguousPath "ambiguous_path" Client "a backend could read the path as that of another route",
    LengthRequired "length_required" Client "the body has no Content-Length, which its backend needs",
    RequestTimeout "request_timeout" Client "the HTTP request did not arrive in time",
    FileFailed "file_failed" Ringbolt "a file could not be sent whole",
}

impl Reason {
    pub const SHED: [Self; 4] = [Self::ConnectionLimit, Self::ClientLimit, Self::HandshakeLimit, Self::SigningQueue];

    /// Those by which a guard turns a client away.
    pub const REFUSALS: [Self; 7] = [
        Self::Denied,
        Self::NotAllowed,
        Self::RateLimited,
        Self::BodyTooLarge,
        Self::NoPassword,
        Self::WrongPassword,
        Self::AuthRefused,
    ];

    /// Those that can end a handshake.
    pub const HANDSHAKE: [Self; 15] = [
        Self::ProxyHeader,
        Self::ProxyUntrusted,
        Self::HandshakeTimeout,
        Self::ClientLeft,
        Self::NotTls,
        Self::NoCommonVersion,
        Self::NoCommonCipher,
        Self::NoCommonProtocol,
        Self::UnknownName,
        Self::CertificateRejected,
        Self::ClientCertificate,
        Self::Signing,
        Self::ClientAlert,
        Self::ClientProtocol,
        Self::Flood,
    ];

    /// Endings whose very first occurrence an alert must see.
    pub const ALARMING: [(Stage, Self); 8] = [
        (Stage::Connect, Self::BackendUnreachable),
        (Stage::Connect, Self::BackendProtocol),
        (Stage::Connect, Self::Descriptors),
        (Stage::Relay, Self::BackendReset),
        (Stage::Relay, Self::KernelTls),
        (Stage::Relay, Self::KeyExhausted),
        (Stage::Files, Self::KernelTls),
        (Stage::Files, Self::FileFailed),
    ];

    /// Everyday endings, which only the debug log mentions.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Completed | Self::Probe | Self::Idle | Self::ClientReset | Self::Shutdown)
            || matches!(self, Self::NoPassword | Self::AuthRefused)
    }
}

/// Why a connection that was due for kernel TLS stays in user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    NoKernelTls,
    Cipher,
    NoRekey,
    PeerClosed,
    Attach,
}

impl Fallback {
    pub const NAMES: [&str; 5] = ["no_kernel_tls", "cipher", "no_rekey", "peer_closed", "attach_failed"];
}
