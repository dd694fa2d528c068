//! Chooses a connection's service from the name and the protocols in its hello.

use super::coalescing::BROWSER_PROTOCOLS;
use super::frontend::{Frontend, Service, ServiceTls, Target};
use super::id::RouteId;

pub struct HandshakeRoute<'a> {
    pub service: &'a Service,
    /// Whether to withhold HTTP/2, because a browser would send other routes' requests over it.
    pub only_http1: bool,
}

pub fn choose<'a>(frontend: &'a Frontend, name: Option<&str>, offered: &[&[u8]]) -> HandshakeRoute<'a> {
    let [http2, http1] = BROWSER_PROTOCOLS;
    let route = frontend.routes.choose(name, offered);
    let service = &frontend.services[route];
    let as_chosen = HandshakeRoute { service, only_http1: false };
    let is_browser = offered.contains(&http2) && offered.contains(&http1);
    if !is_browser || !matches!(service.target, Target::Relay(_)) {
        return as_chosen;
    }
    // A relay that is chosen by `h2` beside the HTTP mode is for gRPC clients, which offer nothing else.
    let other_route = frontend.routes.choose(name, &[http1]);
    let other = &frontend.services[other_route];
    if other.http().is_some_and(|route| !route.is_chosen_by_handshake) {
        return HandshakeRoute { service: other, only_http1: false };
    }
    let Some((tls, name)) = service.tls.as_ref().zip(name) else { return as_chosen };
    let speaks = |tls: &ServiceTls, protocol| tls.config.alpn_protocols.iter().any(|own| own == protocol);
    let crosses = |certificate| frontend.coalescing.crosses_routes(route, certificate);
    if !speaks(tls, http2) || !tls.certificates.matching(name).any(crosses) {
        return as_chosen;
    }
    if speaks(tls, http1) {
        return HandshakeRoute { service, only_http1: true };
    }
    // This route has only HTTP/2. Another may serve the same name over HTTP/1.1.
    let is_named = |route: RouteId| route != RouteId::LISTENER && !frontend.routes.is_nameless(route);
    let serves_http1 = other.tls.as_ref().is_some_and(|tls| speaks(tls, http1) || !speaks(tls, http2));
    if is_named(other_route) == is_named(route) && serves_http1 && !matches!(other.target, Target::Refuse) {
        return HandshakeRoute { service: other, only_http1: true };
    }
    as_chosen
}
