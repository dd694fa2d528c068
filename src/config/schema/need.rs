//! Names what a key can depend on. `native::faults` tests a configuration for each.

/// What must be there for a key to have an effect.
#[derive(Clone, Copy)]
pub enum Need {
    AccessLog,
    AcmeName,
    Tickets,
    OcspFetch,
    Ipv6,
    Tls,
    /// Ringbolt makes the handshake, or the certificates' names choose the route.
    Certificate,
    /// The protocols are offered to clients, or choose the route.
    Alpn,
    ClientAuth,
    Backends,
    /// A backend has a host name, unless lookups are switched off.
    BackendName,
    ProxyV2,
    Root,
    /// Ringbolt reads the requests, in the HTTP mode or for a root.
    Requests,
    HttpBackends,
    /// In the HTTP mode, a required client certificate or a guard stands before backends.
    GuardedBackends,
}

impl Need {
    /// Completes "KEY has no effect", and ends in the fix.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::AccessLog => "without an access log: set log.access, or remove it",
            Self::AcmeName => "without a name to order: add acme = [\"example.com\"] to a listener, or remove it",
            Self::Tickets => "with tickets = false: remove one of them",
            Self::OcspFetch => "unless staples are fetched: add fetch = true, or remove it",
            Self::Ipv6 => "on an IPv4 address: remove it",
            Self::Tls => "with tls = false: remove it",
            Self::Certificate => "with tls = false, or where a passthrough's backend shows the certificate: remove it",
            Self::Alpn => "without TLS and either backends or mode = \"http\": remove it",
            Self::ClientAuth => "with client_verify = \"none\": set that to \"required\", or remove this key",
            Self::Backends => "without backends: move it to a listener or route that has them, or remove it",
            Self::BackendName => "unless a backend has a host name: remove it",
            Self::ProxyV2 => "without backends and send_proxy = \"v2\": add that, or remove it",
            Self::Root => {
                "without root: add one, or remove it; the headers of other replies are set by response_headers"
            }
            Self::Requests => "in a relay: add mode = \"http\", or remove it",
            Self::HttpBackends => "without backends and mode = \"http\": move it to where both are, or remove it",
            Self::GuardedBackends => {
                "without backends, mode = \"http\" and a guard or a required client certificate: move it to the route that has \
                 those, or remove it"
            }
        }
    }
}
